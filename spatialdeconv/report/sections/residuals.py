"""The sections on the result of `residuals`: mismatch, residual programs and identifiability."""

import numpy as np
import pandas as pd

from spatialdeconv.report.components import Card, ReportSection, build_table, format_count, format_enumeration
from spatialdeconv.report.palettes import NEUTRAL_COLOR
from spatialdeconv.report.raster import Canvas, compute_color_limit, compute_mismatch_limits
from spatialdeconv.storage.result_directory import Result

_MAX_PROGRAM_MAPS = 6
_MAX_TABLE_ROWS = 10
_MAX_REGION_ROWS = 30
_REGION_COLUMNS = {
    "region": ("Region", ""),
    "n_spots": ("Spots", ","),
    "median_mismatch": ("Median mismatch", ".2f"),
    "flagged_share": ("Flagged", ".1%"),
    "unexplained_share": ("Unexplained RNA", ".1%"),
    "genes_in_excess": ("Genes in excess", ""),
}
_PAIR_COLUMNS = {
    "type_a": ("Type A", ""),
    "type_b": ("Type B", ""),
    "standard_error": ("Standard error of the split", ".2f"),
    "counts_needed": ("Counts for a standard error of 0.1", ",.0f"),
    "confusable": ("Confusable", ""),
}
_TYPE_COLUMNS = {
    "type": ("Type", ""),
    "mean_share": ("Mean proportion", ".1%"),
    "moved_by_platform": ("TV distance, platform correction", ".2f"),
    "moved_by_learning": ("TV distance, re-estimation", ".2f"),
    "mostly_taken_for": ("If omitted, mainly assigned to", ""),
    "absorbable": ("Absorbable", ""),
}


def build_residual_section(result: Result, canvas: Canvas | None) -> ReportSection:
    """Map the mismatch score and the flags, and tabulate residuals by gene and by region."""
    sentences = [
        "The mismatch score is higher where the reference fits a spot worse. A missing type, another cell state or an "
        "artifact can each raise it, and a small residual does not validate the fit. A platform effect raises it in "
        "every spot, so compare spots within this slide."
    ]
    if result.has("spatial") and np.isfinite(morans_i := result.table("spatial")["morans_i"].to_numpy(float)[0]):
        sentences.append(f"Its Moran's I is {morans_i:.2f} (0: no spatial autocorrelation; 1: large patches).")
    section = ReportSection("residuals", "Residuals", sentences)
    is_count_model = result.run_record.metadata["model"] == "counts"
    if canvas is not None:
        section.cards = _build_mismatch_cards(result.table("spots", ["mismatch", "flagged"]), canvas, is_count_model)
    genes = result.table("genes").nlargest(_MAX_TABLE_ROWS, "pearson" if is_count_model else "weighted_rss")
    if result.run_record.metadata["as_given"]:
        genes = genes.drop(columns=["used", "platform_factor"], errors="ignore")
    sum_format = ",.0f" if is_count_model else ",.4g"
    gene_columns = {
        "gene": ("Gene", ""),
        "pearson": ("Squared Pearson residual (expected: 1)", ",.1f"),
        "weighted_rss": ("Weighted sum of squares", ",.4g"),
        "observed": ("Observed", sum_format),
        "expected": ("Expected", sum_format),
        "platform_factor": ("Platform factor", ".2f"),
        "morans_i": ("Moran's I", ".2f"),
        "used": ("Used in the fit", ""),
    }
    section.tables.append(build_table("Genes with the largest residuals", genes, gene_columns))
    if result.has("regions"):
        regions = result.table("regions").sort_values(["flagged_share", "unexplained_share"], ascending=False)
        section.tables.append(build_table("Regions, by flagged fraction", regions, _REGION_COLUMNS, _MAX_REGION_ROWS))
    return section


def _build_mismatch_cards(spots: pd.DataFrame, canvas: Canvas, is_count_model: bool) -> list[Card]:
    """Map the score, on a range that starts at the slide-wide level and is wide enough not to amplify noise."""
    scores = canvas.compute_bin_means(spots["mismatch"].to_numpy(float))
    lower, upper = compute_mismatch_limits(scores, is_count_model)
    score_map = canvas.render_continuous_map(
        "mismatch", "Mismatch", scores, upper, min_value=lower, max_label=f"{upper:g}"
    )
    flagged = canvas.compute_bin_means(spots["flagged"].to_numpy(float, na_value=np.nan))
    if ((flagged > 0) & (flagged < 1)).any():
        flag_map = canvas.render_continuous_map("flagged", "Fraction of spots flagged", flagged, 1)
    else:
        pixels = canvas.rasterize_codes(np.nan_to_num(flagged, nan=-1).astype(int))
        legend = ((NEUTRAL_COLOR, "not flagged"), ("#d55e00", "flagged"))
        flag_map = canvas.render_categorical_map("flagged", "Flagged spots", pixels, legend)
    return [Card([score_map]), Card([flag_map])]


def build_program_section(result: Result, canvas: Canvas | None) -> ReportSection | None:
    """Build one card per residual program. Return None if there is no program."""
    programs = result.table("programs").head(_MAX_PROGRAM_MAPS)
    if programs.empty:
        return None
    sentences = [
        "A program is a set of genes whose residuals covary in many spots. It is not a cell-type label. To measure its "
        f"effect on the proportions, list residuals/{result.path('discrepancy').name} under `add:` in a second "
        "reference of the config, and run `sweep`."
    ]
    section = ReportSection("programs", "Residual programs", sentences)
    matches = result.table("atlas_matches") if result.has("atlas_matches") else None
    for row in programs.itertuples():
        notes = [
            f"Accounts for {row.mean_share:.1%} of the RNA, and at least 10% in {format_count(row.n_spots, 'spot')}.",
            f"In excess: {row.genes_in_excess}.",
            f"In deficit: {row.genes_in_deficit}.",
            f"Mainly assigned to {row.mostly_taken_for}.",
        ]
        if matches is not None:
            top_matches = matches[(matches["program"] == row.program) & (matches["similarity"] >= 0.05)].head(3)
            ranking = ", ".join(f"{match.atlas_type} ({match.similarity:.2f})" for match in top_matches.itertuples())
            notes.append(f"Most similar in the atlas: {ranking or 'none'}.")
        card = Card([], row.program.replace("program_", "Program "), notes)
        if canvas is not None:
            means = canvas.compute_bin_means(result.table("spots", [row.program])[row.program])
            limit = min(compute_color_limit(means), 1)
            card.maps.append(canvas.render_continuous_map(row.program, card.title, means, limit, caption="Proportion"))
        section.cards.append(card)
    return section


def build_identifiability_section(result: Result) -> ReportSection:
    """Tabulate confusable pairs and absorbable types, and describe the platform factors."""
    metadata = result.run_record.metadata
    is_count_model, condition_number = metadata["model"] == "counts", metadata["condition_number"]
    depth = f" at the median depth of {metadata['median_counts']:,.0f} counts" if is_count_model else ""
    sentences = [
        f"Two types are confusable if the split of a 1:1 mixture has a standard error above 0.2{depth}. This includes "
        "sampling noise only; other types and misspecified profiles add to it. A type is absorbable if a mixture of "
        "the others approximates it, so that its omission from the reference would be undetectable.",
        "Some profiles are mixtures of the others on the genes used, so their proportions are not identifiable."
        if condition_number is None
        else f"The condition number on the genes used is {condition_number:,.1f}; higher means less stable estimates.",
    ]
    if is_count_model:
        sentences.append(_describe_platform_factors(result))
    types = result.table("types").sort_values("mean_share", ascending=False, kind="stable")
    pair_table = build_table("Most similar pairs", result.table("pairs"), _PAIR_COLUMNS, _MAX_TABLE_ROWS)
    tables = [pair_table, build_table("Types", types, _TYPE_COLUMNS)]
    return ReportSection("reference", "Identifiability", sentences, tables=tables)


def _describe_platform_factors(result: Result) -> str:
    genes = result.table("genes", ["gene", "used", "observed", "platform_factor"])
    genes = genes[genes["used"] & (genes["observed"] > 0)].sort_values("platform_factor", kind="stable")
    if genes.empty or np.allclose(genes["platform_factor"], 1):
        return "No platform factors were applied."
    lower, upper = genes["platform_factor"].quantile([0.05, 0.95])
    return (
        f"Platform factors absorbed part of the mismatch: 90% lie between {lower:.2f} and {upper:.2f}, and the "
        f"largest are those of {format_enumeration(genes['gene'].tail(4).tolist()[::-1])}. The total variation (TV) "
        "distance is the fraction of a profile's RNA that a correction reassigned to other genes."
    )
