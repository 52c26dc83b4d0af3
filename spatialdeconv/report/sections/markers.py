"""The section and the finding on whether each type's markers are expressed where the type is estimated."""

from collections.abc import Iterator

from spatialdeconv.report.components import Finding, ReportSection, build_table
from spatialdeconv.storage.result_directory import Result

_COLUMNS = {
    "type": ("Type", ""),
    "support": ("Support", ""),
    "mean_share": ("Mean proportion", ".1%"),
    "marker_ratio": ("Markers, observed / expected", ".2f"),
    "genes": ("Top markers", ""),
}
_MAX_FINDINGS = 3


def build_marker_section(residuals: Result | None) -> ReportSection | None:
    """Tabulate the marker check, with the least supported types first. Return None if there is no such table."""
    if residuals is None or not residuals.has("markers"):
        return None
    markers = residuals.table("markers").sort_values("marker_ratio")
    markers["support"] = markers["support"].str.replace("_", " ")
    sentences = [
        "Where a type is estimated, its markers in the uncorrected reference should be expressed. Platform effects "
        "commonly halve the ratio. An unsupported type probably stands in for RNA that the reference lacks."
    ]
    return ReportSection("markers", "Marker check", sentences, tables=[build_table("By type", markers, _COLUMNS)])


def iter_marker_findings(residuals: Result) -> Iterator[Finding]:
    """Yield a warning for each of the most abundant types that its markers do not support."""
    if residuals.has("markers"):
        unsupported = residuals.table("markers").query("support == 'unsupported'")
        for row in unsupported.nlargest(_MAX_FINDINGS, "mean_share").itertuples():
            text = f"{row.type} is estimated at {row.mean_share:.0%} of the RNA, but its markers ({row.genes}) are at "
            yield Finding(f"{text}{row.marker_ratio:.0%} of the level that this implies.", "markers", True)
