"""Color palettes that remain distinguishable under common color vision deficiencies."""

from functools import cache

import numpy as np

COLORMAP_LEVELS = 32
_CANDIDATE_LEVELS = 16  # per RGB channel, for generated colors
MISSING_COLOR = "#d9d9d9"
NEUTRAL_COLOR = "#ececec"
_OKABE_ITO_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#222222")
CATEGORY_COLORS = (*_OKABE_ITO_COLORS, "#882255", "#999933")  # the last two are from Paul Tol's muted palette
CALL_COLORS = ("#0072b2", "#e69f00", "#cc79a7", "#b8c2cc")
_GROUP_COLORS = ("#332288", "#88ccee", "#ddcc77", "#cc6677", "#117733", "#44aa99", "#aa4499", "#ffaabb")  # Paul Tol's
# Lightness is monotonic along each colormap, so both are readable in grayscale.
PROPORTION_COLORMAP = ("#440154", "#3b528b", "#21918c", "#5ec962", "#fde725")
ERROR_COLORMAP = ("#fdf3d9", "#fec44f", "#ec7014", "#993404", "#3d1202")


def parse_colors(colors: tuple[str, ...]) -> np.ndarray:
    """Convert "#rrggbb" strings to a uint8 array of shape (n_colors, 3)."""
    return np.array([list(bytes.fromhex(color[1:])) for color in colors], np.uint8)


def interpolate_colormap(colormap: tuple[str, ...]) -> np.ndarray:
    """Return RGB values of shape (COLORMAP_LEVELS, 3), linearly interpolated between the colors of `colormap`."""
    offsets = np.linspace(0, len(colormap) - 1, COLORMAP_LEVELS)
    channels = [np.interp(offsets, range(len(colormap)), channel) for channel in parse_colors(colormap).T]
    return np.column_stack(channels).round()


@cache
def build_category_colors(count: int) -> tuple[str, ...]:
    """Return `count` distinct colors. A color does not depend on `count`, so a type keeps it in every figure.

    After CATEGORY_COLORS, each is the candidate farthest from all previous ones (Glasbey's method, in Oklab).
    """
    colors = list(CATEGORY_COLORS)
    if count > len(colors):
        levels = np.linspace(20, 240, _CANDIDATE_LEVELS).astype(np.uint8)
        candidates = levels[np.indices((_CANDIDATE_LEVELS,) * 3).reshape(3, -1).T]
        points = _convert_to_oklab(candidates)
        chroma = np.hypot(points[:, 1], points[:, 2])
        is_usable = (points[:, 0] > 0.35) & (points[:, 0] < 0.9) & (chroma > 0.04) & (chroma < 0.21)
        candidates, points = candidates[is_usable], points[is_usable]
        used_points = _convert_to_oklab(parse_colors((*colors, MISSING_COLOR, NEUTRAL_COLOR)))
        distances = np.linalg.norm(points[:, None] - used_points, axis=2).min(axis=1)
        while len(colors) < count:
            index = distances.argmax()
            colors.append("#" + candidates[index].tobytes().hex())
            distances = np.minimum(distances, np.linalg.norm(points - points[index], axis=1))
    return tuple(colors[:count])


def select_text_color(background: str) -> str:
    """Return black or white, whichever is more legible on the "#rrggbb" color `background`."""
    return "#000000" if _convert_to_oklab(parse_colors((background,)))[0, 0] > 0.6 else "#ffffff"


def _convert_to_oklab(rgb: np.ndarray) -> np.ndarray:
    """Convert uint8 sRGB of shape (n_colors, 3) to Oklab, with the transfer function approximated by a power."""
    to_cone_responses = [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
    to_oklab = [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]
    return np.cbrt((rgb / 255) ** 2.2 @ np.transpose(to_cone_responses)) @ np.transpose(to_oklab)


def build_label_colors(key: str, count: int) -> tuple[str, ...]:
    """Return the colors of the labels `key` of `MapData`. Regions and niches do not share the colors of the types."""
    if key in ("calls", "singlets"):
        return CALL_COLORS if key == "calls" else build_category_colors(count)
    generated_colors = build_category_colors(len(CATEGORY_COLORS) + max(count - len(_GROUP_COLORS), 0))
    return (*_GROUP_COLORS, *generated_colors[len(CATEGORY_COLORS) :])[:count]
