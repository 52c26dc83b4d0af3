"""`check`: describes the inputs and the planned run, and reports the errors that would stop it."""

import json
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from spatialdeconv.datatypes.containers import Reference, Slide
from spatialdeconv.errors import DataError, SpatialDeconvError, to_user_error
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.graph_inputs import build_slide_graph
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.preprocessing.counts import validate_count_block
from spatialdeconv.preprocessing.gene_matching import report_count_coverage
from spatialdeconv.readers.annotation_tables import read_gene_values, read_regions
from spatialdeconv.runtime.events import collect_events
from spatialdeconv.runtime.progress import report_progress
from spatialdeconv.workflows.check_summary import iter_cohort_summary, iter_slide_summary
from spatialdeconv.workflows.cohort.sample_sheet import read_sample_configs
from spatialdeconv.workflows.cohort.shared_inputs import count_slides_per_gene
from spatialdeconv.workflows.late_inputs import validate_late_inputs

logger = logging.getLogger(__name__)

_DEFAULT_TYPE_COUNT = 20  # for the memory estimate, if there is no reference
_BASE_MEMORY_BYTES = 500e6  # the interpreter, the libraries and the compiled kernels


@dataclass(frozen=True)
class CheckResult:
    """The result of `check` for a slide or a cohort. `metadata` is the document that `check --json` prints."""

    metadata: dict[str, Any]

    def to_json(self) -> str:
        """Serialize `metadata`."""
        return json.dumps(self.metadata, indent=1)

    def to_text(self) -> str:
        """Format `metadata` as labeled lines."""
        iter_summary = iter_cohort_summary if "cohort" in self.metadata else iter_slide_summary
        lines = [*iter_summary(self.metadata), *(("Problem", problem) for problem in self.metadata["problems"])]
        return "\n".join(f"{label + ':':<12} {text}" for label, text in lines)

    def validate_runnable(self) -> None:
        """Raise the first problem as a DataError. Without a reference, only an unreadable sample is an error."""
        has_unreadable_sample = any("n_spots" not in sample for sample in self.metadata.get("cohort", {}).values())
        if self.metadata["problems"] and (has_unreadable_sample or self.metadata["reference"] is not None):
            raise DataError(self.metadata["problems"][0])


def check_inputs(context: RunContext) -> CheckResult:
    """Read and validate all inputs of the configured slide or cohort, without writing anything."""
    if context.is_cohort:
        return CheckResult(_check_cohort(context))
    return CheckResult(_check_slide(context)[0])


def _check_slide(context: RunContext) -> tuple[dict[str, Any], set[str]]:
    """Return the slide's metadata, and the IDs of the reference genes that it contains."""
    config, input_cache = context.config, context.input_cache
    with collect_events() as event_log:
        slide = input_cache.read_slide()
        spot_totals, gene_totals, gene_entry_counts = _sum_counts(slide, context)
        metadata = _describe_slide(slide, spot_totals) | {"reference": None, "genes": None, "graph": None}
        problems = metadata["problems"] = []
        is_shared, gene_ids = np.ones(len(slide.genes), bool), set()
        if config.has_reference():  # every reference is validated, and the first is described
            references = (input_cache.read_reference(config.get_reference(name)) for name in config.references)
            match, *_ = [input_cache.match_genes(slide, reference) for reference in references]
            if config.fit.gene_weights is not None:
                read_gene_values(config.fit.gene_weights)
            validate_late_inputs(context, "report", slide, match)
            is_shared, gene_ids = match.columns >= 0, set(match.reference.genes["id"])
            coverage = report_count_coverage(float(gene_totals[is_shared].sum()), float(gene_totals.sum()))
            metadata["reference"] = _describe_reference(match.reference)
            metadata["genes"] = match.metadata | {"share_of_counts": coverage}
        if slide.counts is not None and not gene_totals[is_shared].any():
            problems.append(f"{slide.source_name}: all counts of the used genes are zero. Check the matrix.")
        if slide.coordinates is not None and len(slide.spots) > 1:
            try:
                for settings in config.graphs.values() or [config.get_graph()]:
                    graph = build_slide_graph(context, settings, Provenance(context, "check", Path()))
                    metadata["graph"] = metadata["graph"] or graph.metadata["graph"]
            except DataError as error:
                problems.append(str(error))
        if not problems and (region_table := config.find_region_table()) is not None:
            read_regions(*region_table, slide.spots, slide)
    n_types = metadata["reference"]["n_types"] if metadata["reference"] else _DEFAULT_TYPE_COUNT
    metadata["plan"] = {
        "model": config.fit.model,
        "n_types": n_types,
        "lambda": config.lambda_.value,
        "can_smooth": metadata["graph"] is not None,
        "memory_gb": _estimate_memory_gb(len(slide.spots), gene_entry_counts[is_shared], n_types),
    }
    return metadata | {"warnings": event_log.warnings}, gene_ids


def _check_cohort(context: RunContext) -> dict[str, Any]:
    """Check each sample, and return the metadata of the cohort."""
    config, samples, gene_ids, genes = context.config, {}, {}, None
    with collect_events() as event_log:
        _, sample_configs = read_sample_configs(config)
        for name in config.references if config.has_reference() else ():  # an error here belongs to no sample
            context.input_cache.read_reference(config.get_reference(name))
        for name, sample_config in sample_configs.items():
            logger.info("sample %s: checking.", name)
            # The copy of the cache shares the references, and releases the slide after this sample.
            sample_context = replace(context, config=sample_config, cached_inputs=dict(context.cached_inputs))
            try:
                samples[name], gene_ids[name] = _check_slide(sample_context)
            except (SpatialDeconvError, OSError) as error:
                samples[name] = {"problems": [str(to_user_error(error))]}
        problems = [f"sample {name}: {problem}" for name, sample in samples.items() for problem in sample["problems"]]
        if gene_ids and config.has_reference():
            slide_counts = list(count_slides_per_gene(gene_ids).values())
            genes = {"n_shared": slide_counts.count(len(gene_ids)), "n_union": len(slide_counts)}
    readable_samples = [samples[name] for name in gene_ids]
    return {
        "n_spots": sum(sample["n_spots"] for sample in readable_samples),
        "n_genes": min((sample["n_genes"] for sample in readable_samples), default=0),
        "total_counts": sum(sample["total_counts"] for sample in readable_samples),
        "cohort": samples,
        "reference": readable_samples[0]["reference"] if readable_samples else None,
        "genes": genes,
        "plan": {"memory_gb": max((sample["plan"]["memory_gb"] for sample in readable_samples), default=0)},
        "problems": problems,
        "warnings": event_log.warnings,
    }


def _sum_counts(slide: Slide, context: RunContext) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Validate the counts in one streaming pass; return spot totals, gene totals and stored entries per gene."""
    n_spots, n_genes, start = len(slide.spots), len(slide.genes), 0
    spot_totals, gene_totals, gene_entry_counts = np.zeros(n_spots), np.zeros(n_genes), np.zeros(n_genes, np.int64)
    with report_progress("Reading counts", n_spots) as advance:
        for block in slide.counts.iter_blocks() if slide.counts else ():
            if context.config.fit.model == "counts":
                validate_count_block(slide, block, start, context.config.spots.fractional_counts)
            else:
                block = block.copy()
                np.nan_to_num(block.data, copy=False, posinf=0, neginf=0)
            spot_totals[start : start + block.shape[0]] = block @ np.ones(n_genes)
            gene_totals += np.ones(block.shape[0]) @ block
            gene_entry_counts += np.bincount(block.indices, minlength=n_genes)
            start += block.shape[0]
            advance(block.shape[0])
    return spot_totals, gene_totals, gene_entry_counts


def _describe_slide(slide: Slide, spot_totals: np.ndarray) -> dict[str, Any]:
    is_used = np.ones(len(slide.spots), bool) if slide.coordinates is None else ~np.isnan(slide.coordinates[:, 0])
    spot_totals = spot_totals[is_used]
    total_counts = float(spot_totals.sum())
    return {
        "n_spots": len(spot_totals),
        "n_genes": len(slide.genes),
        "total_counts": int(total_counts) if total_counts.is_integer() else total_counts,
        "median_counts": float(np.median(spot_totals)) if len(spot_totals) else 0.0,
        "n_empty_spots": int((spot_totals == 0).sum()),
        "n_unplaced": int((~is_used).sum()),
        "n_off_tissue": 0,
        "has_coordinates": slide.coordinates is not None,
        "first_spot": slide.spots[int(is_used.argmax())],
        "files": [str(path) for path in slide.files],
        "samples": None,
    } | slide.metadata


def _describe_reference(reference: Reference) -> dict[str, Any]:
    cell_counts = np.full(len(reference.types), np.nan) if reference.n_cells is None else reference.n_cells
    types = dict(zip(reference.types, (None if np.isnan(count) else int(count) for count in cell_counts), strict=True))
    return {"path": reference.source_name, "n_types": len(types), "types": types, **reference.metadata}


def _estimate_memory_gb(n_spots: int, gene_entry_counts: np.ndarray, n_types: int) -> float:
    """Estimate the peak memory of `run`, rounded up to 0.1 GB, from the stored entries of each used gene."""
    count_bytes = 6 * int(gene_entry_counts.sum())
    spot_bytes = n_spots * (400 + 40 * n_types)
    profile_bytes = 200 * len(gene_entry_counts) * n_types
    return math.ceil((_BASE_MEMORY_BYTES + count_bytes + spot_bytes + profile_bytes) / 1e8) / 10
