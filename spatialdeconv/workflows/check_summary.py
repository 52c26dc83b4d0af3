"""The text output of `check`, as (label, text) lines."""

from collections.abc import Iterator
from typing import Any

from spatialdeconv.errors import format_name_list

type SummaryLines = Iterator[tuple[str, str]]

_READ_OPTION_LABELS = {"slot": "counts from", "bin_size": "bin size", "genes_in": "genes in", "table": "table"}
_SPOT_COUNT_LABELS = {
    "n_empty_spots": "of them empty",
    "n_unplaced": "more without coordinates",
    "n_off_tissue": "off tissue",
}


def iter_slide_summary(metadata: dict[str, Any]) -> SummaryLines:
    """Yield the lines that describe one slide and the planned run."""
    read_options = [f"{label} {metadata[key]}" for key, label in _READ_OPTION_LABELS.items() if key in metadata]
    yield "Slide", f"{', '.join(metadata['files'])} ({', '.join([metadata['layout'], *read_options])})"
    spot_counts = [f"{metadata[key]:,} {label}" for key, label in _SPOT_COUNT_LABELS.items() if metadata[key]]
    yield "Spots", "; ".join([f"{metadata['n_spots']:,}", *spot_counts])
    yield "Counts", "{total_counts:,} on {n_genes:,} genes; median {median_counts:,g} per spot".format_map(metadata)
    if samples := metadata["samples"]:
        yield "Samples", f"{format_name_list(samples, 8)}, from {metadata['samples_from']}; no edges between samples"
    if graph := metadata["graph"]:
        template = "{n_edges:,} edges ({0}); {n_isolated:,} spots isolated; median length {median_distance:.4g} ({1})"
        yield "Graph", template.format(", ".join(graph["neighbors"]), metadata.get("units", "input units"), **graph)
    elif not metadata["has_coordinates"]:
        yield "Graph", "no coordinates were found; smoothing requires --coordinates"
    if reference := metadata["reference"]:
        yield from _iter_reference_summary(reference)
        template = "{n_shared:,} shared, by {matched_by}; {share_of_counts:.1%} of counts"
        yield "Genes", template.format_map(metadata["genes"])
    plan = metadata["plan"]
    steps = f", smooth (lambda {plan['lambda']}), residuals, report" if plan["can_smooth"] else " only (--until fit)"
    yield "Run", f"fit ({plan['model']}){steps}" + ("" if reference else "; requires -r REFERENCE")
    yield "Memory", f"about {plan['memory_gb']} GB" + ("" if reference else f" with {plan['n_types']} types")


def iter_cohort_summary(metadata: dict[str, Any]) -> SummaryLines:
    """Yield one line per sample, then the totals."""
    for name, sample in metadata["cohort"].items():
        yield (
            "Sample",
            f"{name}: {'; '.join(_iter_sample_details(sample)) if 'n_spots' in sample else 'cannot be used'}",
        )
    yield "Spots", f"{metadata['n_spots']:,} in total"
    if reference := metadata["reference"]:
        yield from _iter_reference_summary(reference)
    if metadata["genes"]:
        yield (
            "Genes",
            "{n_union:,} of the reference are used; {n_shared:,} are in every usable slide".format_map(
                metadata["genes"]
            ),
        )
    yield "Memory", f"about {metadata['plan']['memory_gb']} GB for the largest sample"


def _iter_sample_details(metadata: dict[str, Any]) -> Iterator[str]:
    yield "{n_spots:,} spots; median {median_counts:,g} counts".format_map(metadata)
    if metadata["genes"]:
        yield "{n_shared:,} genes shared, with {share_of_counts:.1%} of counts".format_map(metadata["genes"])
    graph = metadata["graph"]
    yield f"{graph['n_edges']:,} edges ({', '.join(graph['neighbors'])})" if graph else "no graph, so only --until fit"


def _iter_reference_summary(reference: dict[str, Any]) -> SummaryLines:
    details = [reference["layout"], *(f"{key} {reference[key]}" for key in ("slot", "label") if key in reference)]
    yield "Reference", f"{reference['path']} ({', '.join(details)})"
    types = (name if n_cells is None else f"{name} ({n_cells:,})" for name, n_cells in reference["types"].items())
    yield "Types", f"{reference['n_types']}: {', '.join(types)}"
