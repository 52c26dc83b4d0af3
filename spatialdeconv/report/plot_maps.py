"""Draws one panel on matplotlib axes: the tissue image, the spots or pies, and the scale bar."""

from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection, PolyCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgba_array
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from PIL import Image

from spatialdeconv.config.figures import PlotSettings
from spatialdeconv.datatypes.map_data import MapData
from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.report import aggregation, geometry
from spatialdeconv.report.palettes import MISSING_COLOR
from spatialdeconv.report.plot_panels import ColorScale, Panel
from spatialdeconv.report.raster import Canvas, compute_layout
from spatialdeconv.report.templating import escape_control_characters

_MAX_DRAWN_SPOTS = 30_000  # per panel; more go through the rasterizer
_MAX_VECTOR_SPOTS = 30_000  # per figure; more are embedded in PDF and SVG as an image
_MAX_PIES = 5000
_PIE_ARC_POINTS = 20
_MIN_WEDGE_FRACTION = 0.002
_MAX_RASTER_SIDE_PIXELS = 3000
_SQUARE_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def build_mappable(scale: ColorScale) -> ScalarMappable:
    """Convert `scale` to the object that colors values and draws a color bar."""
    colormap = LinearSegmentedColormap.from_list("", scale.colormap).with_extremes(bad=MISSING_COLOR)
    return ScalarMappable(Normalize(*scale.limits), colormap)


class MapPainter:
    """The geometry that the panels of a figure share. Axes are in slide coordinates, unless samples are tiled.

    Attributes
    ----------
    window
        Left, top, right and bottom of the axes.
    """

    def __init__(self, data: MapData, settings: PlotSettings, n_panels: int) -> None:
        positions = data.positions
        if settings.crop and "x" in positions:
            if "sample" in positions and positions["sample"].nunique() > 1:
                raise UsageError(f"{data.source_name}: has several samples. Select one with --sample to crop it.")
            left, top, right, bottom = settings.crop
            is_inside = positions["x"].between(left, right) & positions["y"].between(top, bottom)
            if not is_inside.any():
                x, y = (f"{positions[axis].min():g} to {positions[axis].max():g}" for axis in "xy")
                raise UsageError(f"The crop contains no spot. The slide spans x = {x} and y = {y}.")
            positions = positions.assign(x=positions["x"].where(is_inside), y=positions["y"].where(is_inside))
        if (layout := compute_layout(positions)) is None:
            raise DataError(f"{data.source_name}: its spots have no coordinates. Fit with --coordinates.")
        self._layout, self._opacity, self._image_opacity = layout, settings.opacity, settings.image_opacity
        self._rows = np.flatnonzero(~np.isnan(layout.coordinates[0]))
        first_position = positions[["x", "y"]].iloc[self._rows[0]].to_numpy(float)
        self._shift = np.zeros(2) if layout.sample_labels else first_position - layout.coordinates[:, self._rows[0]]
        self.window = settings.crop or (*self._shift, *(self._shift + layout.extent))
        self._images = geometry.place_images(layout, positions, data.background, settings.crop)
        # In small panels, the gaps between spots would blend the image's colors into the map's.
        self._diameter = geometry.compute_spot_diameter(layout, bool(self._images) and n_panels == 1)
        self._microns_per_unit = geometry.find_microns_per_unit(layout, data.background)
        self._is_rasterized = n_panels * len(self._rows) > _MAX_VECTOR_SPOTS
        self.panel_width_pixels = _MAX_RASTER_SIDE_PIXELS  # the caller sets this when the grid is known

    @property
    def aspect_ratio(self) -> float:
        """Height over width of a panel."""
        left, top, right, bottom = self.window
        return (bottom - top) / (right - left)

    @cached_property
    def _canvas(self) -> Canvas:
        side_length = int(self.panel_width_pixels * np.sqrt(self.aspect_ratio))
        return Canvas(self._layout, int(np.clip(side_length, 50, _MAX_RASTER_SIDE_PIXELS)))

    @cached_property
    def _reduced_images(self) -> list[np.ndarray]:
        """The images at no more than twice the output resolution, since matplotlib resamples them for each panel."""
        factors = (max(image.pixels.shape[1] // self.panel_width_pixels, 1) for image in self._images)
        pairs = zip(self._images, factors, strict=True)
        return [np.asarray(Image.fromarray(image.pixels).reduce(factor)) for image, factor in pairs]

    def draw_panel(self, axes: Axes, panel: Panel, has_scale_bar: bool) -> None:
        """Draw `panel` with the y axis pointing down, as in the image."""
        for image, pixels in zip(self._images, self._reduced_images, strict=True):
            self._draw_image(axes, pixels, image.box, alpha=self._image_opacity)
        title = panel.title
        if panel.values.ndim == 2:
            title = self._draw_pies(axes, panel)
        elif len(self._rows) > _MAX_DRAWN_SPOTS:
            self._draw_raster(axes, panel)
        else:
            self._draw_spots(axes, _compute_colors(panel, panel.values[self._rows]))
        left, top, right, bottom = self.window
        axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal", title=escape_control_characters(title))
        axes.set_axis_off()
        for x, y, name in self._layout.sample_labels:
            axes.text(x, 1 - y, escape_control_characters(name), transform=axes.transAxes, va="top", size="small")
        if has_scale_bar and self._microns_per_unit:
            self._draw_scale_bar(axes, self._microns_per_unit)

    def _draw_image(self, axes: Axes, pixels: np.ndarray, box: tuple[float, ...], **options: Any) -> None:
        left, top, right, bottom = np.add(box, np.tile(self._shift, 2))
        axes.imshow(pixels, extent=(left, right, bottom, top), origin="upper", **options)

    def _draw_spots(self, axes: Axes, colors: np.ndarray) -> None:
        centers = self._layout.coordinates[:, self._rows].T + self._shift
        options: dict[str, Any] = {"facecolors": colors, "linewidths": 0, "alpha": self._opacity}
        if self._layout.is_square_lattice:  # antialiasing would show the seams between squares
            corners: Any = centers[:, None] + self._diameter * _SQUARE_CORNERS
            collection: Any = PolyCollection(corners, antialiased=False, **options)
        else:
            options |= {"units": "xy", "offsets": centers, "offset_transform": axes.transData}
            collection = EllipseCollection(self._diameter, self._diameter, 0, **options)
        collection.set_rasterized(self._is_rasterized)
        axes.add_collection(collection, autolim=False)

    def _draw_raster(self, axes: Axes, panel: Panel) -> None:
        canvas = self._canvas
        if panel.scale is None:
            values = aggregation.compute_modes(canvas.membership, panel.values)
        else:
            values = canvas.compute_bin_means(panel.values)
        colors = np.vstack([_compute_colors(panel, values), np.zeros(4)])  # the index -1 is transparent
        pixels = (255 * colors + 0.5).astype(np.uint8)[canvas.pixel_bins].reshape(canvas.height, canvas.width, 4)
        box = tuple((np.array([0, 0, canvas.width, canvas.height]) - 0.25) * canvas.pixel_size)
        self._draw_image(axes, pixels, box, interpolation="nearest", alpha=self._opacity)

    def _draw_pies(self, axes: Axes, panel: Panel) -> str:
        """Draw a pie per spot or, for many spots, per grid cell. Return a title that states the aggregation."""
        layout, title = self._layout, ""
        centers, fractions, diameter = layout.coordinates[:, self._rows], panel.values[self._rows], layout.spacing
        if len(self._rows) > _MAX_PIES:
            membership, centers, diameter = aggregation.group_into_grid(layout.coordinates, diameter, _MAX_PIES // 2)
            fractions = aggregation.compute_means(membership, panel.values)
            title = f"Each pie is the mean of about {np.median(membership.sum(axis=1)):.0f} spots"
        pies, types = np.nonzero(fractions > _MIN_WEDGE_FRACTION)
        ends, sizes = np.cumsum(fractions, axis=1)[pies, types], fractions[pies, types]
        angles = 2 * np.pi * (ends[:, None] - sizes[:, None] * np.linspace(0, 1, _PIE_ARC_POINTS))
        arcs = 0.46 * diameter * np.stack([np.sin(angles), -np.cos(angles)], axis=2)  # clockwise from the top
        wedges = np.concatenate([np.zeros((len(pies), 1, 2)), arcs], axis=1) + (centers.T + self._shift)[pies, None]
        collection = PolyCollection(wedges, facecolors=_compute_colors(panel, types), linewidths=0, alpha=self._opacity)
        collection.set_rasterized(len(wedges) > _MAX_VECTOR_SPOTS)
        axes.add_collection(collection, autolim=False)
        return title

    def _draw_scale_bar(self, axes: Axes, microns_per_unit: float) -> None:
        max_microns = 0.24 * (self.window[2] - self.window[0]) * microns_per_unit
        power = 10 ** np.floor(np.log10(max_microns))
        microns = max(step * power for step in (1, 2, 5) if step == 1 or step * power <= max_microns)
        label = f"{microns / 1000:g} mm" if microns >= 1000 else f"{microns:g} µm"
        thickness = 0.006 * (self.window[2] - self.window[0])
        options = {"size_vertical": thickness, "label_top": True, "pad": 0.25, "borderpad": 0.4, "sep": 1.5}
        scale_bar = AnchoredSizeBar(axes.transData, microns / microns_per_unit, label, "lower left", **options)
        scale_bar.patch.set(alpha=0.85, linewidth=0)
        axes.add_artist(scale_bar)


def _compute_colors(panel: Panel, values: np.ndarray) -> np.ndarray:
    """Return RGBA of shape (len(values), 4)."""
    if panel.scale is not None:
        return build_mappable(panel.scale).to_rgba(values)
    return to_rgba_array([*(color for color, _ in panel.legend), MISSING_COLOR])[values]
