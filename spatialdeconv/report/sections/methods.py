"""The methods section: the models and settings that produced the results, their warnings and their inputs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.report.components import ReportSection, ReportTable, format_count, format_enumeration
from spatialdeconv.report.sections.sweep import describe_variants
from spatialdeconv.storage.result_directory import Result, ResultSet, collect_distinct_warnings
from spatialdeconv.storage.run_record import RunRecord

_EDIT_PHRASES = {
    "add": "added from",
    "replace": "profiles replaced for",
    "merge": "types merged into",
    "drop": "without",
}
_SMOOTHING_SENTENCES = {
    "adaptive_weights": "Edges across which a likelihood-ratio test found a difference far beyond the noise were "
    "downweighted.",
    "composition_prior": "The reported proportions are tempered posterior means, by expectation propagation, under a "
    "spike-and-exponential prior per type that is centered on each spot's neighborhood.",
}
_CORRECTION_PHRASES = {"platform_factors": "a platform factor per gene", "learn_profiles": "per-type re-estimation"}
_LAMBDA_METHOD_PHRASES = {
    "given": "set by the user",
    "count_splitting": "selected by count splitting (squared error on a held-out 20% of the molecules)",
    "sure": "selected by Stein's unbiased risk estimate",
}


def build_methods_section(results: ResultSet, graph: Graph | None, graph_metadata: dict[str, Any]) -> ReportSection:
    """Build the methods paragraph, and the tables of warnings and input checksums."""
    sentences: list[str] = []
    if results.fit is not None:
        sentences += _describe_fit(results.fit)
    elif results.smooth or results.residuals:
        sentences.append("The proportions come from a table or a fit outside this directory.")
    if results.smooth is not None:
        sentences.append(_describe_smoothing(results.smooth, _describe_graph(graph, graph_metadata)))
    if results.residuals is not None:
        sentences += _describe_residuals(results.residuals.run_record)
    if results.sweep is not None:
        sentences.append(f"Sensitivity was assessed on a fixed gene set, under {describe_variants(results.sweep)}.")
    warning_rows = [[step, warning] for warning, step in collect_distinct_warnings(results.steps).items()]
    input_rows = {
        entry.checksum: [format_enumeration([Path(file).name for file in entry.files]), entry.checksum]
        for result in results.steps
        for entry in result.run_record.inputs.values()
        if entry.directory is None
    }
    warning_table = ReportTable("Warnings", ["Step", "Warning"], [False, False], warning_rows)
    input_table = ReportTable("Inputs", ["Files", "Checksum"], [False, False], list(input_rows.values()))
    return ReportSection("methods", "Methods", sentences, tables=[warning_table, input_table])


def _describe_reference(source: dict[str, Any]) -> str:
    """Return the file name of a recorded reference source, followed by its edits."""
    text = _describe_reference(source["base"]) if "base" in source else Path(source["path"]).name
    for key, phrase in _EDIT_PHRASES.items():
        if names := [Path(name).name if key == "add" else name for name in source.get(key) or ()]:
            text += f", {phrase} {format_enumeration(names, 10)}"
    return text


def _describe_fit(fit: Result) -> Iterator[str]:
    record = fit.run_record
    genes, settings, reference = record.metadata["genes"], record.config["fit"], record.inputs["reference"]
    size = format_count(len(fit.types()), "type")
    if "label" in reference.metadata:
        size += f", from {reference.metadata['n_cells']:,} cells labeled by “{reference.metadata['label']}”"
    yield (
        f"Cell-type proportions were estimated with spatialdeconv {record.tool_version} against the reference in "
        f"{_describe_reference(reference.source)} ({size}). Slide and reference share "
        f"{format_count(genes['n_shared'], 'gene')}, matched by {genes['matched_by']}, of which {genes['n_used']:,} "
        "have positive weight."
    )
    if settings["model"] == "counts":
        corrections = format_enumeration([phrase for key, phrase in _CORRECTION_PHRASES.items() if settings[key]])
        adaptation = corrections and f", and corrected by {corrections}, to a degree set by the estimated mismatch"
        yield (
            f"Profiles were normalized to sum to one{adaptation}. The objective for each spot was a gene-weighted "
            "Poisson likelihood of its raw counts, with depth as a free parameter. Standard errors derive from the "
            "curvature of that likelihood, inflated for overdispersion and for the estimated mismatch."
        )
        if shared_model := record.inputs.get("shared_model"):
            yield (
                f"Profiles and gene weights were estimated jointly on a cohort of "
                f"{format_count(shared_model.metadata['n_samples'], 'sample')}, over the union of their genes."
            )
    else:
        yield (
            f"The objective for each spot was {'weighted' if settings['gene_weights'] else 'ordinary'} least squares "
            "on the input values, without normalization. Standard errors derive from each spot's residual variance."
        )
    yield (
        "Proportions are constrained to be non-negative and to sum to one. They are RNA proportions over the shared "
        "genes, not cell fractions, and are conditional on the reference."
    )


def _describe_graph(graph: Graph | None, metadata: dict[str, Any]) -> str:
    methods = format_enumeration(metadata.get("neighbors", []))
    text = f"a {methods} neighbor graph" if methods else "the input graph"
    if graph is None or not len(graph.weight):
        return text
    min_weight, max_weight = graph.weight.min(), graph.weight.max()
    weights = f"w = {min_weight:.3g}" if min_weight == max_weight else f"w from {min_weight:.3g} to {max_weight:.3g}"
    return f"{text} ({weights}{', derived from expression' if metadata.get('weights_from_expression') else ''})"


def _describe_smoothing(smooth: Result, graph_text: str) -> str:
    metadata = smooth.run_record.metadata
    method = _LAMBDA_METHOD_PHRASES[metadata["lambda_method"]]
    if metadata["lambda"] == 0:
        return f"No smoothing was applied: λ = 0 was {method}."
    likelihood = "count likelihood" if metadata["likelihood"] == "counts" else "Gaussian likelihood approximation"
    additions = "".join(f"{sentence} " for key, sentence in _SMOOTHING_SENTENCES.items() if metadata.get(key))
    return (
        f"Smoothing added the penalty (λ/2) Σ w ‖pᵢ − pⱼ‖² over the edges of {graph_text} to the {likelihood}, under "
        f"the same constraints, with λ = {metadata['lambda']:g} {method}. {additions}The uncertainty of smoothed "
        "values is an approximate posterior standard error, from Gaussian belief propagation."
    )


def _describe_residuals(record: RunRecord) -> Iterator[str]:
    origin = "smoothed" if "smooth" in record.inputs else "independent" if "fit" in record.inputs else "input"
    text = f"Residuals were computed for the {origin} proportions"
    if record.metadata["as_given"]:
        text += f", against {_describe_reference(record.inputs['reference'].source)} without correction"
    yield f"{text}."
    if record.metadata["model"] == "counts":
        yield "The mismatch score compares the slide's recurring expression patterns with the uncorrected reference."
