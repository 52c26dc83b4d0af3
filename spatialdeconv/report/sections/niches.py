"""The section on recurring neighborhoods and the co-location of types."""

from spatialdeconv.datatypes.map_data import to_sorted_labels
from spatialdeconv.report.components import Card, ReportSection, build_table, format_count
from spatialdeconv.report.raster import Canvas
from spatialdeconv.storage.result_directory import Result

_FDR_THRESHOLD = 0.05
_MAX_ROWS = 40
_TYPES_PER_NICHE = 3
_NICHE_COLUMNS = {"niche": ("Niche", ""), "n_spots": ("Spots", ","), "types": ("Main types", "")}
_PAIR_COLUMNS = {
    "type_a": ("Type", ""),
    "type_b": ("Other type", ""),
    "relation": ("Relation", ""),
    "log2_enrichment": ("log2 enrichment", "+.2f"),
    "lower": ("Lower", "+.2f"),
    "upper": ("Upper", "+.2f"),
    "q_value": ("q-value", ".2g"),
}


def build_niches_section(result: Result | None, canvas: Canvas | None) -> ReportSection | None:
    """Map and describe the niches, and list the significant pairs. `canvas` has the spots of the fit."""
    if result is None:
        return None
    summary, pairs = result.run_record.metadata["niches"], result.table("colocation")
    sentences = [
        f"The neighborhoods of radius {summary['hops']} in the independent fit form "
        f"{format_count(summary['count'], 'niche')}. Clustering also divides a gradient or a uniform tissue.",
        f"{summary['n_significant']:,} of {format_count(pairs['p_value'].count(), 'co-location test')} have a q-value "
        f"below {_FDR_THRESHOLD}, with {summary['replicates']} as the replicates. A positive enrichment means that two "
        "types meet more than their other pairs predict.",
    ]
    composition = result.table("composition").sort_values(["niche", "mean_proportion"], ascending=[True, False])
    composition["types"] = composition["cell_type"] + composition["mean_proportion"].map(" {:.0%}".format)
    niches = composition.groupby("niche", as_index=False).agg(
        {"n_spots": "first", "types": lambda labels: ", ".join(labels.iloc[:_TYPES_PER_NICHE])}
    )
    significant = pairs[pairs["q_value"] < _FDR_THRESHOLD].replace({"relation": {"same_spot": "same spot"}})
    tables = [
        build_table("Niches", niches, _NICHE_COLUMNS),
        build_table("Types that occur together or apart", significant, _PAIR_COLUMNS, _MAX_ROWS),
    ]
    cards = []
    if canvas is not None and "fit" in result.run_record.inputs:
        labels = to_sorted_labels(result.table("spots", ["niche"])["niche"])
        cards.append(Card([canvas.render_label_map("niches", "Niche", labels)]))
    return ReportSection("niches", "Niches and co-location", sentences, cards, tables)
