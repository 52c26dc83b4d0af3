"""The `fit` step: read a slide and a reference, and write each spot's independent estimate."""

from collections.abc import Callable
from pathlib import Path

from spatialdeconv.analysis.fit import FitResult, fit_proportions
from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.datatypes.table_specs import FIT_TABLES
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.model_inputs import build_model_inputs
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.runner import run_step
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.preprocessing.gene_matching import GeneMatch
from spatialdeconv.runtime.events import time_phase

FIT_STEP = StepSpec("fit", ("spots", "references", "genes", "fit", "format", "seed"), FIT_TABLES)


def run_fit(
    context: RunContext, output_directory: Path, validate: Callable[[Slide, GeneMatch], None] | None = None
) -> None:
    """Fit the config's slide to its first reference, unless `output_directory` is up to date.

    `validate` is called after the inputs have been read, and before the fit starts.
    """
    config, cache = context.config, context.input_cache

    def compute_result(provenance: Provenance) -> FitResult:
        slide_source, reference_source = config.get_slide(), config.get_reference()
        with time_phase("read"):
            slide, reference = cache.read_slide(slide_source), cache.read_reference(reference_source)
            provenance.add_input("spots", slide.files, slide_source, metadata=slide.metadata)
            provenance.add_input("reference", reference.files, reference_source, metadata=reference.metadata)
            inputs = build_model_inputs(provenance, slide, cache.match_genes(slide, reference))
            if validate is not None:
                validate(slide, inputs.match)
        return fit_proportions(inputs, config.fit, seed=config.seed)

    run_step(FIT_STEP, context, output_directory, compute_result)
