"""Construction of the weighted neighbor graph of a slide."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.config import graph as rules
from spatialdeconv.datatypes.containers import Graph, Slide
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.graph import edge_weights
from spatialdeconv.graph.statistics import compute_graph_statistics
from spatialdeconv.numerics.count_splitting import HELD_OUT_FRACTION, CountSplitter
from spatialdeconv.numerics.hashing import hash_names
from spatialdeconv.numerics.sparse_counts import MAX_GENES, SparseCounts
from spatialdeconv.preprocessing.counts import load_counts
from spatialdeconv.preprocessing.sample_detection import find_section_candidates
from spatialdeconv.runtime.events import emit_warning


@dataclass(frozen=True)
class WeightRuleInputs:
    """The data of the weight rules, aligned with the spots of the slide.

    Attributes
    ----------
    rule_data
        By index in `GraphSettings.weights`. For `regions`, codes of shape (n_spots,), -1 if unlabeled. For `features`,
        values of shape (n_spots, n_features), NaN if missing. For `overrides`, a `Graph`.
    load_counts
        For `expression`: takes the output column of each slide gene, or -1. By default, counts are read from the slide.
    """

    rule_data: Mapping[int, Any] = field(default_factory=dict)
    load_counts: Callable[[np.ndarray], SparseCounts] | None = None


@dataclass(frozen=True)
class GraphResult:
    """A graph with its run.json entries: `graph`, and `split` if the weights depend on expression."""

    graph: Graph
    metadata: dict[str, Any]

    def format_summary(self) -> str:
        """Return the edge, degree and component statistics."""
        return (
            "{n_edges:,} edges ({}; {n_cut_edges:,} cut) among {n_spots:,} spots, median length {median_distance:.4g} "
            "in input units. Degree {min_degree} to {max_degree}, median {median_degree:g}; "
            "components: {n_components:,}; isolated spots: {n_isolated:,}."
        ).format(", ".join(self.metadata["graph"]["neighbors"]), **self.metadata["graph"])


def build_graph(
    slide: Slide, settings: rules.GraphSettings, *, rule_inputs: WeightRuleInputs, seed: int, one_slide: bool = False
) -> GraphResult:
    """Find the neighbors within each sample, multiply the factors of the weight rules, then apply the overrides.

    Parameters
    ----------
    slide
        Must have coordinates.
    settings, rule_inputs
        The neighbor method and the weight rules. Paths in `settings` appear only in messages.
    seed
        Seed of the count split for expression weights.
    one_slide
        Skip the detection of overlapping sections.
    """
    graph, methods = _find_slide_neighbors(slide, settings, one_slide)
    metadata: dict[str, Any] = {}
    for index, rule in enumerate(settings.weights):
        match rule:
            case rules.UniformRule():
                factors = np.full(len(graph.weight), rule.weight)
            case rules.DistanceRule():
                factors = edge_weights.compute_kernel_factors(graph.distance, rule.scale, rule.kernel)
            case rules.RegionsRule():
                factors = edge_weights.compute_region_factors(graph, rule_inputs.rule_data[index], rule.across)
            case rules.FeaturesRule():
                factors = edge_weights.compute_feature_factors(graph, rule_inputs.rule_data[index], rule.scale)
            case rules.ExpressionRule():
                metadata["split"] = {"seed": seed, "held_out_share": HELD_OUT_FRACTION}
                counts, splitter = _prepare_count_split(slide, rule_inputs, seed)
                factors = edge_weights.compute_expression_factors(graph, counts, splitter, rule.scale)
            case _:
                continue
        graph = replace(graph, weight=graph.weight * factors)
    for index, rule in enumerate(settings.weights):
        if isinstance(rule, rules.OverridesRule):
            overrides = _compute_override_lengths(rule_inputs.rule_data[index], slide, str(rule.table))
            graph = edge_weights.apply_edge_overrides(graph, overrides)
    if len(graph.weight) == 0:
        hint = "Increase `radius` (--radius), in coordinate units." if settings.radius else "Use `fit` on its own."
        raise DataError(f"{slide.source_name}: no two of its {len(slide.spots):,} spots are neighbors. {hint}")
    metadata["graph"] = compute_graph_statistics(graph) | {
        "neighbors": sorted(set(methods)),
        "median_distance": float(np.median(graph.distance)),
        "weights_from_expression": "split" in metadata,
    }
    return GraphResult(graph, metadata)


def _find_slide_neighbors(slide: Slide, settings: rules.GraphSettings, one_slide: bool) -> tuple[Graph, list[str]]:
    """Call `find_neighbors`, and add the slide's name and a correction to its errors."""
    from spatialdeconv.graph.neighbors import find_neighbors
    from spatialdeconv.graph.section_overlap import SectionOverlapError

    if slide.coordinates is None:
        raise DataError(
            f"{slide.source_name}: has no coordinates, which the graph requires. Set spots.coordinates (--coordinates) "
            "to a table of spot, x and y, or use `fit` or `run --until fit`."
        )
    load_groups = None if one_slide else cache(partial(find_section_candidates, slide.annotations))
    try:
        sample_codes = None if slide.samples is None else slide.samples.codes
        return find_neighbors(slide.coordinates, sample_codes, settings, load_groups)
    except SectionOverlapError as error:
        hint = "Set spots.sample_column (--sample-column) to the column of section names, or split the file."
        if error.columns:
            hint = f"They differ in {format_name_list(error.columns, 5)}: add --sample-column {error.columns[0]!r}."
        if slide.samples is not None:
            hint += f" This is within one sample of {slide.metadata['samples_from']}: repeat the flag per column."
        raise DataError(
            f"{slide.source_name}: detected overlapping sections: {error}. {hint} "
            "For a single section, set spots.one_slide (--one-slide) to skip this check."
        ) from error
    except DataError as error:
        raise DataError(f"{slide.source_name}: {error}") from error


def _prepare_count_split(slide: Slide, rule_inputs: WeightRuleInputs, seed: int) -> tuple[SparseCounts, CountSplitter]:
    """Load the counts for expression weights, and create the splitter that λ selection will also use."""
    emit_warning(
        "Expression weights are derived from the signal being smoothed, so their boundaries are unstable. "
        "They exclude the counts that are held out to select λ."
    )
    # The fit sums genes with duplicate names, so their counts would be split differently there.
    names = slide.genes["name"]
    genes = pd.Index(names[~names.duplicated(keep=False)].sort_values()[:MAX_GENES])
    counts = (rule_inputs.load_counts or partial(load_counts, slide))(genes.get_indexer(names))
    return counts, CountSplitter(hash_names(slide.spots), hash_names(genes), seed)


def _compute_override_lengths(edges: Graph, slide: Slide, source_name: str) -> Graph:
    """Set the edge lengths from the coordinates, and reject edges between samples or spots without coordinates."""
    assert slide.coordinates is not None
    distance = np.linalg.norm(slide.coordinates[edges.source] - slide.coordinates[edges.target], axis=1)
    is_invalid = np.isnan(distance)
    if slide.samples is not None:
        is_invalid |= slide.samples.codes[edges.source] != slide.samples.codes[edges.target]
    if is_invalid.any():
        source, target = (slide.spots[nodes[is_invalid][0]] for nodes in (edges.source, edges.target))
        raise DataError(f"{source_name}: {source!r} and {target!r} need coordinates in one sample. Remove that edge.")
    return replace(edges, distance=distance)
