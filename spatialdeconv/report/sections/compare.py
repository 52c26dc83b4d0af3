"""The section on differences in composition between groups."""

from spatialdeconv.report.components import ReportSection, build_table, format_count
from spatialdeconv.storage.result_directory import Result

_FDR_THRESHOLD = 0.05
_MAX_ROWS = 60
_CONTRAST_COLUMNS = {
    "cell_type": ("Type", ""),
    "group_a": ("From", ""),
    "group_b": ("To", ""),
    "mean_a": ("Mean (from)", ".1%"),
    "difference": ("Difference", "+.1%"),
    "lower": ("Lower", "+.1%"),
    "upper": ("Upper", "+.1%"),
    "q_value": ("q-value", ".2g"),
    "log2_ratio": ("Relative log2 ratio", "+.2f"),
    "ratio_q_value": ("q-value of the ratio", ".2g"),
    "n_units": ("Replicates", ","),
}


def build_compare_section(result: Result | None) -> ReportSection | None:
    """List the contrasts in order of increasing p-value."""
    if result is None:
        return None
    summary = result.run_record.metadata["compare"]
    tests = result.table("contrasts").sort_values("p_value", kind="stable")
    sentences = [
        f"{summary['n_significant']:,} of {format_count(tests['p_value'].count(), 'test')} have a q-value below "
        f"{_FDR_THRESHOLD}. Differences are in percentage points of RNA, with 95% intervals.",
        "The replicates are spatial blocks, so the tests describe this tissue and not a population."
        if summary["replicates"] == "blocks"
        else f"Each {summary['unit']} is one replicate.",
        "An increase in one type lowers all others. The relative ratio removes that dilution: it compares a type's "
        "change with that of the median type.",
    ]
    if n_untested := tests["p_value"].isna().sum():
        sentences.append(f"There are too few replicates to test {format_count(n_untested, 'difference')}.")
    table = build_table("Contrasts", tests, _CONTRAST_COLUMNS, _MAX_ROWS)
    return ReportSection("compare", "Composition between groups", sentences, tables=[table])
