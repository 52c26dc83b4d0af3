"""The `build-reference` command: summarize labeled cells as one table."""

import logging
from pathlib import Path

from spatialdeconv.errors import UsageError
from spatialdeconv.pipeline.cache_key import find_input_files
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.readers.formats.reference_summary import build_summary_columns
from spatialdeconv.storage.managed_file import validate_output_file

logger = logging.getLogger(__name__)

REFERENCE_STEP = StepSpec("build-reference", ("references", "fit", "format"), writes_single_file=True)


def run_build_reference(context: RunContext, output_path: Path) -> None:
    """Write the summary of the baseline reference to the Parquet or TSV file `output_path`."""
    if output_path.suffix.lower() not in (".parquet", ".tsv"):
        raise UsageError(f"{output_path}: the summary is a single table. Use the extension .parquet or .tsv.")
    source = context.config.get_reference()
    provenance = Provenance(context, REFERENCE_STEP.name, output_path.parent)
    validate_output_file(output_path, find_input_files(REFERENCE_STEP, context), context.config.force)
    with provenance.record_events():
        reference = context.input_cache.read_reference(source)
    provenance.add_input("reference", reference.files, source, metadata=reference.metadata)
    provenance.write_file(output_path, build_summary_columns(reference))
    logger.info(f"build-reference: {len(reference.types)} types × {len(reference.genes):,} genes. Wrote {output_path}")
