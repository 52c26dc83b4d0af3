"""The section on the result of `sweep`: verdicts, variants, boundaries and sensitivity maps."""

import pandas as pd

from spatialdeconv.report.components import Card, ReportSection, build_table, format_count, format_enumeration
from spatialdeconv.report.raster import Canvas, compute_color_limit
from spatialdeconv.storage.result_directory import Result

_MAX_VARIANT_ROWS = 100
_MAX_BOUNDARY_ROWS = 10
_FACTOR_NOUNS = {"lambda": "other λ value", "graph": "other graph", "reference": "other reference"}
_VERDICT_COLUMNS = {
    "type": ("Type", ""),
    "verdict": ("Verdict", ""),
    "evidence": ("Determining variant", ""),
    "prior_shift": ("Shift by prior", ".0%"),
    "reference_shift": ("Shift by reference", ".0%"),
    "corrections_shift": ("Shift by corrections", ".0%"),
    "mean_range": ("Mean range", ".1%"),
    "mean_standard_error": ("Mean standard error", ".1%"),
}
_VARIANT_COLUMNS = {
    "label": ("Variant", ""),
    "held_out_score": ("Held-out score", ".4f"),
    "residual": ("Residual", ",.4g"),
    "roughness": ("Roughness", ".4f"),
    "distance": ("RNA reassigned", ".1%"),
    "dominant_agreement": ("Same dominant type", ".1%"),
}


def describe_variants(sweep: Result) -> str:
    """Count the alternatives of each factor, since a verdict does not cover a factor that was not varied."""
    variants = sweep.table("variants")
    counts = {noun: variants[factor].nunique(dropna=False) - 1 for factor, noun in _FACTOR_NOUNS.items()}
    counts["disabled correction"] = int((variants["factor"] == "corrections").sum())
    return format_enumeration([format_count(count, noun) if count else f"no {noun}" for noun, count in counts.items()])


def read_verdicts(sweep: Result | None) -> dict[str, str]:
    """Return the display text of the verdict by type name; empty without a sweep."""
    if sweep is None:
        return {}
    types = sweep.table("types").dropna(subset="verdict")
    return dict(zip(types["type"], types["verdict"].str.replace("_", " "), strict=True))


def build_sweep_section(sweep: Result, canvas: Canvas | None) -> ReportSection:
    """Tabulate verdicts, variants and boundaries, and map the sensitivity of each spot."""
    variants, types = sweep.table("variants"), sweep.table("types")
    factor_labels = {"lambda": "λ = " + variants["lambda"].map("{:g}".format)}
    factor_labels |= {factor: f"{factor} " + variants[factor].astype(str) for factor in ("graph", "reference")}
    variants["label"] = factor_labels["reference"] + ", " + factor_labels["graph"] + ", " + factor_labels["lambda"]
    if "corrections" in variants:  # absent from results of 0.1.0
        factor_labels["corrections"] = variants["corrections"].astype(str).str.replace("_", " ")
        is_changed = variants["corrections"] != variants["corrections"].iloc[0]
        variants["label"] += (", " + factor_labels["corrections"]).where(is_changed, "")
    for factor, labels in (factor_labels | {"baseline": "baseline: " + variants["label"]}).items():
        variants["label"] = variants["label"].mask(variants["factor"] == factor, labels)
    types["evidence"] = types["evidence"].replace(dict(zip(variants["variant"], variants["label"], strict=True)))
    types["verdict"] = types["verdict"].str.replace("_", " ")
    sentences = [
        f"The slide was refitted under {describe_variants(sweep)}. The shift of a type is its mean change divided by "
        "its mean proportion, and a shift above 20% determines the verdict. The shift is an average over the slide, so "
        "a robust type can still vary where the maps are dark. A higher held-out score with different proportions "
        "shows dependence on the reference, not which reference is correct."
    ]
    tables = [build_table("Verdicts", types, _VERDICT_COLUMNS)]
    tables.append(build_table("Variants", variants, _VARIANT_COLUMNS, _MAX_VARIANT_ROWS))
    section = ReportSection("sweep", "Sweep", sentences, tables=tables)
    if sweep.has("boundaries"):
        _add_boundary_table(section, sweep, variants)
    if canvas is not None:
        spots = sweep.table("spots", ["range", "dominant_stability"])
        ranges = canvas.compute_bin_means(spots["range"])
        instability = canvas.compute_bin_means(1 - spots["dominant_stability"])
        limit = min(compute_color_limit(ranges), 1)
        range_map = canvas.render_continuous_map("sweep_range", "Maximum range across variants", ranges, limit)
        type_map = canvas.render_continuous_map("sweep_dominant", "Variants with another dominant type", instability, 1)
        section.cards = [Card([range_map]), Card([type_map])]
    return section


def _add_boundary_table(section: ReportSection, sweep: Result, variants: pd.DataFrame) -> None:
    """Tabulate the contrast of each boundary, with the retained fraction under each graph variant."""
    boundaries, paths, sides = sweep.table("boundaries"), sweep.table("boundary_paths"), ["side_a", "side_b"]
    censored_text = f"> {variants['lambda'].max():g}"
    boundaries["fades_at"] = [censored_text if pd.isna(value) else f"{value:g}" for value in boundaries["fades_at"]]
    columns = {
        "side_a": ("Side A", ""),
        "side_b": ("Side B", ""),
        "contrast": ("Contrast (RNA that changes type)", ".0%"),
        "fades_at": ("Halved at λ", ">"),
        "kept_by_baseline": ("Retained by the baseline", ".0%"),
    }
    for graph, penalty_weight in variants.loc[variants["factor"] == "graph", ["graph", "lambda"]].to_numpy():
        retained = paths[(paths["graph"] == graph) & (paths["lambda"] == penalty_weight)].set_index(sides)["kept"]
        boundaries = boundaries.join(retained.rename(f"graph {graph}"), on=sides)
        columns[f"graph {graph}"] = (f"by graph {graph}", ".0%")
    section.tables.append(build_table("Boundaries", boundaries, columns, _MAX_BOUNDARY_ROWS))
