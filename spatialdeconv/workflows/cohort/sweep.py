"""`sweep` on a cohort: each sample is swept on models that all samples share, and the tables are combined."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from spatialdeconv.config.cluster import ClusterSettings
from spatialdeconv.datatypes.table_specs import VERDICTS_TABLE, TableSpec, define_table
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.runner import run_step
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.steps.sweep import run_sweep
from spatialdeconv.storage.result_directory import Result
from spatialdeconv.workflows.cohort.aggregation import SampleEntry
from spatialdeconv.workflows.cohort.runner import CohortWorkflow, run_workflow

logger = logging.getLogger(__name__)

_VERDICTS_TABLE = TableSpec("types", "Sensitivity verdict of each type by sample", ("sample", *VERDICTS_TABLE.columns))
_COMPOSITION_TABLE = define_table(
    "composition",
    "Mean proportion of each type by sample and variant",
    "sample variant reference graph lambda corrections factor type mean_share shift residual_change",
)
_STATUS_TABLE = define_table("status", "Outcome and baseline λ of each sample's sweep", "sample status lambda error")
COHORT_SWEEP_TABLES = (_VERDICTS_TABLE, _COMPOSITION_TABLE, _STATUS_TABLE)
COMBINE_SWEEPS_STEP = StepSpec("combine-sweeps", ("format",), COHORT_SWEEP_TABLES, uses_all_variants=True)


def run_cohort_sweep(context: RunContext, output_directory: Path, sample_selector: str | int | None = None) -> None:
    """Sweep each sample into `NAME/sweep`, and combine the results. See `run_workflow`."""
    workflow = CohortWorkflow(_sweep_sample, ["sweep"], COMBINE_SWEEPS_STEP, _combine_sweeps, is_sweep=True)
    run_workflow(workflow, context, output_directory, sample_selector)


def _sweep_sample(context: RunContext, sample_directory: Path) -> None:
    """Fit all variants in this process, which may already be a worker of the configured cluster."""
    local_config = context.config.model_copy(update={"cluster": ClusterSettings()})
    run_sweep(context.with_config(local_config), sample_directory / "sweep")


def _combine_sweeps(context: RunContext, samples: Sequence[SampleEntry], output_directory: Path) -> None:
    """Write the combined tables, unless they are up to date. run.json is written only if no sample failed."""
    write_tables = partial(_write_combined_tables, samples)
    if summary := run_step(COMBINE_SWEEPS_STEP, context, output_directory, write_tables, {"samples": samples}):
        logger.info("sweep: %s Wrote %s", summary, output_directory)


def _write_combined_tables(samples: Sequence[SampleEntry], provenance: Provenance) -> str:
    """Write COHORT_SWEEP_TABLES, and return a summary for the log."""
    sweeps = {sample["name"]: Result.open(sample["directories"]["sweep"]) for sample in samples if not sample["error"]}
    verdicts = [sweep.table("types").assign(sample=name) for name, sweep in sweeps.items()]
    compositions = [
        sweep.table("variants").merge(sweep.table("composition"), on="variant").assign(sample=name)
        for name, sweep in sweeps.items()
    ]
    tables = {
        spec: pd.concat(parts or [pd.DataFrame()], ignore_index=True).reindex(columns=list(spec.columns))
        for spec, parts in ((_VERDICTS_TABLE, verdicts), (_COMPOSITION_TABLE, compositions))
    }
    tables[_STATUS_TABLE] = pd.DataFrame([{"sample": sample["name"]} | sample["annotations"] for sample in samples])
    penalty_weights = {name: sweep.run_record.metadata["lambda"] for name, sweep in sweeps.items()}
    tables[_STATUS_TABLE]["status"] = ["failed" if sample["error"] else "ok" for sample in samples]
    tables[_STATUS_TABLE]["lambda"] = [penalty_weights.get(sample["name"], float("nan")) for sample in samples]
    tables[_STATUS_TABLE]["error"] = [sample["error"] for sample in samples]
    for spec, table in tables.items():
        provenance.write_table(spec.name, table, spec.description)
    provenance.is_complete = len(sweeps) == len(samples)
    is_robust = tables[_VERDICTS_TABLE]["verdict"].eq("robust").groupby(tables[_VERDICTS_TABLE]["type"]).all()
    return f"{len(sweeps)} of {len(samples)} samples. {is_robust.sum()} of {len(is_robust)} types are robust in all."
