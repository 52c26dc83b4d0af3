"""The section on genes that differ within a type."""

from spatialdeconv.report.components import ReportSection, build_table, format_count, format_enumeration
from spatialdeconv.storage.result_directory import Result

_FDR_THRESHOLD = 0.05
_MAX_ROWS = 40
_GENES_PER_CONTRAST = 5
_CONTRAST_COLUMNS = {"cell_type": ("Type", ""), "group_a": ("From", ""), "group_b": ("To", "")}
_COUNT_COLUMNS = _CONTRAST_COLUMNS | {"tested": ("Genes tested", ","), "up": ("Up", ","), "down": ("Down", ",")}
_GENE_COLUMNS = _CONTRAST_COLUMNS | {
    "gene": ("Gene", ""),
    "log2_fold_change": ("log2 fold change", "+.2f"),
    "standard_error": ("Standard error", ".2f"),
    "q_value": ("q-value", ".2g"),
}


def build_expression_section(result: Result | None) -> ReportSection | None:
    """List the number of discoveries per type and pair of groups, and the strongest genes of each."""
    if result is None:
        return None
    summary, tests = result.run_record.metadata["expression"], result.table("contrasts")
    section = ReportSection("expression", "Expression within types", [])
    if len(summary["n_replicates"]) == 1:
        section.sentences.append("There is one group, so nothing is tested. The table `means` has the expression.")
    else:
        is_significant, changes = tests["q_value"] < _FDR_THRESHOLD, tests["log2_fold_change"]
        section.sentences += [
            f"{is_significant.sum():,} of {format_count(len(tests), 'test')} have a q-value below {_FDR_THRESHOLD}, "
            "after adjustment for composition and for leakage between types.",
            "The replicates are spatial blocks, so the tests describe this tissue and not a population."
            if summary["replicates"] == "blocks"
            else "The replicates are the units, such as patients.",
        ]
        keys = list(_CONTRAST_COLUMNS)
        counts = tests[keys].assign(tested=1, up=is_significant & (changes > 0), down=is_significant & (changes < 0))
        counts = counts.groupby(keys, observed=True, as_index=False).sum()
        counts = counts.iloc[(-counts["up"] - counts["down"]).argsort(kind="stable")]
        strongest = tests[is_significant].groupby(keys, observed=True).head(_GENES_PER_CONTRAST)
        section.tables += [
            build_table("Genes that differ", counts, _COUNT_COLUMNS, _MAX_ROWS),
            build_table("Strongest genes of each contrast", strongest, _GENE_COLUMNS, _MAX_ROWS),
        ]
    if skipped_types := list(summary["skipped_types"]):
        section.sentences.append(f"At least one group has too little of {format_enumeration(skipped_types, 8)}.")
    return section
