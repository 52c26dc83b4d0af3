"""Reads the files of the weight rules and builds a graph, for `build-graph`, `sweep` and `check`."""

import numpy as np

from spatialdeconv.analysis.graph import GraphResult, WeightRuleInputs, build_graph
from spatialdeconv.config.graph import FeaturesRule, GraphSettings, OverridesRule, RegionsRule
from spatialdeconv.datatypes.containers import Graph, Slide
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.preprocessing.spot_matching import align_spots
from spatialdeconv.readers.annotation_tables import read_regions, read_spot_values
from spatialdeconv.readers.edge_list import read_graph
from spatialdeconv.runtime.events import emit_warning

type _TableRule = RegionsRule | FeaturesRule | OverridesRule


def build_slide_graph(
    context: RunContext, settings: GraphSettings, provenance: Provenance, input_prefix: str = ""
) -> GraphResult:
    """Build the graph of the configured slide, and record its statistics and rule tables in `provenance`.

    The table of rule `index` is recorded as the input `{input_prefix}weights.{index}`.
    """
    slide, rule_data = context.input_cache.read_slide(), {}
    for index, rule in enumerate(settings.weights):
        if isinstance(rule, RegionsRule | FeaturesRule | OverridesRule):
            provenance.add_input(f"{input_prefix}weights.{index}", [rule.table], rule)
            rule_data[index] = _read_rule_table(rule, slide)
    rule_inputs, config = WeightRuleInputs(rule_data, context.input_cache.read_counts), context.config
    result = build_graph(slide, settings, rule_inputs=rule_inputs, seed=config.seed, one_slide=config.spots.one_slide)
    provenance.metadata.update(result.metadata)
    return result


def _read_rule_table(rule: _TableRule, slide: Slide) -> np.ndarray | Graph:
    """Read the table of `rule` in the slide's order, and warn about spots that it does not cover."""
    spots = slide.spots
    if isinstance(rule, OverridesRule):
        return read_graph(rule.table, spots)
    if isinstance(rule, RegionsRule):
        values = read_regions(rule.table, rule.column, spots, slide).codes
        n_missing, quantity = np.sum(values < 0), "region"
    else:
        table = read_spot_values(rule.table, rule.columns)
        rows = align_spots(table.index, spots, rule.table)
        values = np.where(rows[:, None] >= 0, table.to_numpy()[rows], np.nan)
        n_missing, quantity = np.isnan(values.sum(axis=1)).sum(), "features"
    if n_missing:
        emit_warning(f"{rule.table}: {n_missing} spots have no {quantity}. The rule leaves their edges unchanged.")
    return values
