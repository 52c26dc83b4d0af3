"""The findings at the top of the page."""

from collections.abc import Iterator

import numpy as np

from spatialdeconv.report.components import Finding, format_count, format_enumeration
from spatialdeconv.report.sections.markers import iter_marker_findings
from spatialdeconv.report.sections.proportions import EstimateSummary
from spatialdeconv.report.sections.sweep import describe_variants, read_verdicts
from spatialdeconv.storage.result_directory import Result, ResultSet, collect_distinct_warnings

_SINGLE_TYPE_THRESHOLD = 0.9
_MIN_ABUNDANT_PROPORTION = 0.02
_MIN_ATLAS_SIMILARITY = 0.5  # for naming an atlas type


def build_findings(results: ResultSet, summaries: list[EstimateSummary]) -> list[Finding]:
    """Return the findings that are specific to this slide: warnings first, and the marker check first among those."""
    return sorted(_iter_findings(results, summaries), key=lambda finding: not finding.is_warning)


def _iter_findings(results: ResultSet, summaries: list[EstimateSummary]) -> Iterator[Finding]:
    """Yield the findings in descending order of importance."""
    yield from (Finding(notice, "", True) for notice in results.notices)
    if results.residuals is None:
        yield Finding("The reference has not been checked against the slide. Run `residuals`.", "")
    else:
        yield from iter_marker_findings(results.residuals)
        yield from _iter_mismatch_findings(results.residuals)
    if summaries:
        yield from _iter_composition_findings(summaries[-1])
    for record in (result.run_record for result in results.steps):
        if record.metadata.get("convergence", {}).get("converged") is False:
            yield Finding(f"`{record.step}` did not fully converge. See its warnings.", "methods", True)
    if results.residuals is not None:
        yield from _iter_identifiability_findings(results.residuals)
    if results.sweep is not None:
        yield _build_sweep_finding(results.sweep)
    if warning_count := len(collect_distinct_warnings(results.steps)):
        yield Finding(f"The steps emitted {format_count(warning_count, 'warning')}.", "methods", True)


def _iter_composition_findings(summary: EstimateSummary) -> Iterator[Finding]:
    order = np.argsort(-summary.mean_proportions, kind="stable")
    top_types = [f"{summary.types[index]} ({summary.mean_proportions[index]:.0%})" for index in order[:3]]
    n_missing = summary.n_spots - summary.n_estimated
    text = f"The largest mean RNA proportions are those of {format_enumeration(top_types)}."
    text += f" Spots without an estimate: {n_missing:,} of {summary.n_spots:,}." if n_missing else ""
    yield Finding(text, "types", n_missing > summary.n_spots / 5)
    if len(order) > 2 and summary.n_estimated > 20 and summary.mean_proportions.max() > _SINGLE_TYPE_THRESHOLD:
        text = f"{summary.types[order[0]]} accounts for nearly all RNA. The reference may not match this tissue."
        yield Finding(text, "types", True)


def _iter_mismatch_findings(result: Result) -> Iterator[Finding]:
    """Report a missing type. Other programs are cell states, which nearly every real slide has."""
    metadata, programs = result.run_record.metadata, result.table("programs")
    if missing_type := metadata.get("missing_type"):
        text = (
            f"The reference appears to lack a cell type: {missing_type['mean_share']:.1%} of the RNA is marked by "
            f"{format_enumeration(missing_type['genes'])}, which no type expresses at that level."
        )
    elif "missing_type" not in metadata and len(programs):  # without counts, markers cannot be tested
        missing_type = top_program = programs.iloc[0].to_dict()
        text = (
            f"The reference does not explain a residual program with {top_program['mean_share']:.1%} of the RNA and "
            f"{format_enumeration(top_program['genes_in_excess'].split(', ')[:4])} in excess."
        )
    else:
        return
    if result.has("atlas_matches"):
        matches = result.table("atlas_matches").query("rank == 1 and similarity >= @_MIN_ATLAS_SIMILARITY")
        for atlas_type in matches.loc[matches["program"] == missing_type["program"], "atlas_type"]:
            text += f" In the atlas it most resembles {atlas_type}, which is a hypothesis and not a label."
    yield Finding(text, "programs" if missing_type["program"] else "residuals", True)


def _iter_identifiability_findings(result: Result) -> Iterator[Finding]:
    """Report confusable pairs among the types that are abundant on this slide."""
    pairs, types = result.table("pairs"), result.table("types")
    abundant_types = types.loc[types["mean_share"] >= _MIN_ABUNDANT_PROPORTION, "type"]
    pairs = pairs[pairs["confusable"].astype(bool) & pairs["type_a"].isin(abundant_types)]
    pairs = pairs[pairs["type_b"].isin(abundant_types)]
    if len(pairs):
        subject = format_enumeration(pairs.iloc[0][["type_a", "type_b"]].tolist())
        subject += f", or {format_count(len(pairs) - 1, 'other pair')} of abundant types" if len(pairs) > 1 else ""
        text = f"A single typical spot cannot distinguish {subject}. Use their sum, or a mean over many spots."
        yield Finding(text, "reference", True)


def _build_sweep_finding(sweep: Result) -> Finding:
    types_by_verdict: dict[str, list[str]] = {}
    for name, verdict in read_verdicts(sweep).items():
        types_by_verdict.setdefault(verdict, []).append(name)
    robust_count = format_count(len(types_by_verdict.pop("robust", [])), "type")
    text = f"Under {describe_variants(sweep)}, the sweep finds {robust_count} robust on average."
    for verdict, names in types_by_verdict.items():
        text += f" {verdict.capitalize()}: {format_enumeration(names)}."
    return Finding(text, "sweep", bool(types_by_verdict))
