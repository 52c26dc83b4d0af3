"""The inputs that all samples of a cohort share: the reference summaries, the gene set and the count model."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from spatialdeconv.analysis.shared_model import TrainingPool, count_samples, iter_shared_models
from spatialdeconv.analysis.sweep import restrict_to_common_genes
from spatialdeconv.config.analysis import FitSettings
from spatialdeconv.config.inputs import ReferenceSource, SpotsSource
from spatialdeconv.config.schema import Config
from spatialdeconv.datatypes.containers import Reference, Slide
from spatialdeconv.errors import DataError, format_name_list, to_user_error
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.runner import run_step
from spatialdeconv.pipeline.shared_model_file import SHARED_MODEL_NAME, write_shared_models
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.preprocessing.counts import load_counts
from spatialdeconv.preprocessing.gene_matching import GeneMatch
from spatialdeconv.readers.formats.reference_summary import build_summary_columns
from spatialdeconv.runtime.events import emit_warning, time_phase
from spatialdeconv.storage.result_directory import Result

logger = logging.getLogger(__name__)

REFERENCE_STEP = StepSpec("summarise-reference", ("references", "fit", "format"))  # run.json's released spelling
GENES_STEP = StepSpec("share-genes", ("references", "genes", "fit", "format"), uses_all_variants=True)
MODEL_STEP = StepSpec("share-model", ("references", "genes", "fit", "seed"), uses_all_variants=True)
SWEEP_MODELS_STEP = StepSpec("share-sweep-models", (*MODEL_STEP.config_sections, "sweep"), uses_all_variants=True)


def prepare_shared_inputs(
    config: Config,
    command: tuple[str, ...],
    slides: Mapping[str, SpotsSource],
    shared_directory: Path,
    is_sweep: bool = False,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Write `reference/`, `genes/` and `model/` in `shared_directory`, unless they are up to date.

    With `is_sweep`, every named reference is summarized, and `model/` has a model for each variant.

    Returns
    -------
    shared_sections
        The config sections that make a sample use these files.
    errors
        The error message of each slide that cannot be read, by sample name.
    """
    slides = dict(sorted(slides.items()))  # the model must not depend on the order of the sample sheet
    reader_config = config.model_copy(update={"fit": FitSettings(model=config.fit.model)})
    references = _summarize_references(RunContext(reader_config, command=command), shared_directory, is_sweep)
    context = RunContext(reader_config.model_copy(update={"references": references}), command=command)
    run_step(GENES_STEP, context, shared_directory / "genes", partial(_write_gene_union, slides), {"slides": slides})
    metadata = Result.open(shared_directory / "genes").run_record.metadata
    if not has_own_model(config):
        return {"references": references}, metadata["unreadable"]

    slides = {name: source for name, source in slides.items() if name not in metadata["unreadable"]}
    model_settings = config.fit.model_copy(update={"cell_fractions": False})
    context = context.with_config(context.config.model_copy(update={"fit": model_settings}))
    spec, model_directory = SWEEP_MODELS_STEP if is_sweep else MODEL_STEP, shared_directory / "model"
    write_models = partial(_write_models, slides, metadata["n_samples"], is_sweep)
    run_step(spec, context, model_directory, write_models, {"slides": slides})
    fit_settings = config.fit.model_copy(update={"shared_model": model_directory / SHARED_MODEL_NAME})
    errors = metadata["unreadable"] | Result.open(model_directory).run_record.metadata["unreadable"]
    return {"references": references, "fit": fit_settings}, errors


def has_own_model(config: Config) -> bool:
    """Return whether the cohort estimates a shared model. Least squares uses the reference as given."""
    return config.fit.model == "counts" and config.fit.shared_model is None


def list_shared_directories(config: Config, shared_directory: Path) -> list[Path]:
    """Return the result directories of the baseline that `prepare_shared_inputs` writes."""
    return [shared_directory / name for name in ("reference", "genes", *["model"] * has_own_model(config))]


def _summarize_references(context: RunContext, shared_directory: Path, is_sweep: bool) -> dict[str, ReferenceSource]:
    """Summarize the baseline reference, or all references for a sweep, and return the source of each summary."""
    config, summaries = context.config, {}
    for number, name in enumerate(list(config.references)[: None if is_sweep else 1], 1):
        directory = shared_directory / ("reference" if number == 1 else f"reference_{number}")
        reference_config = config.model_copy(update={"references": {name: config.get_reference(name)}})
        run_step(REFERENCE_STEP, context.with_config(reference_config), directory, _write_summary)
        summaries[name] = ReferenceSource(path=Result.open(directory).path("reference"))
    return summaries


def _write_summary(provenance: Provenance) -> None:
    source = provenance.context.config.get_reference()
    reference = provenance.context.input_cache.read_reference(source)
    provenance.add_input("reference", reference.files, source, metadata=reference.metadata)
    provenance.write_table("reference", build_summary_columns(reference))


@contextmanager
def _record_error(errors: dict[str, str], sample_name: str) -> Iterator[None]:
    """Store an exception of the block in `errors`, so that the other samples continue."""
    try:
        yield
    except MemoryError:  # not caused by the sample's files, so it must not be cached as the sample's error
        raise
    except Exception as error:
        logger.debug("Traceback:", exc_info=True)
        errors[sample_name] = str(to_user_error(error))


def _validate_any_usable(slides: Mapping[str, SpotsSource], errors: Mapping[str, str]) -> None:
    if len(errors) == len(slides):
        raise DataError("No sample can be used. The first error is in {}: {}".format(*next(iter(errors.items()))))


def _read_matched_slide(
    provenance: Provenance, name: str, source: SpotsSource
) -> tuple[Slide, GeneMatch, dict[str, Reference]]:
    """Read a slide without caching it, and return it with the result of `restrict_to_common_genes`."""
    cache = provenance.context.input_cache
    slide = cache.read_slide(source, cache=False)
    provenance.add_input(f"spots.{name}", slide.files, source)
    references = provenance.context.config.references.items()
    matches = {key: cache.match_genes(slide, cache.read_reference(reference)) for key, reference in references}
    return slide, *restrict_to_common_genes(matches)


def _write_gene_union(slides: Mapping[str, SpotsSource], provenance: Provenance) -> None:
    gene_ids, sample_counts, errors = {}, {}, dict[str, str]()
    for name, source in slides.items():
        with _record_error(errors, name):
            slide, match, _ = _read_matched_slide(provenance, name, source)
            gene_ids[name], sample_counts[name] = set(match.reference.genes["id"]), count_samples(slide)
    _validate_any_usable(slides, errors)
    genes, slide_counts = zip(*sorted(count_slides_per_gene(gene_ids).items()), strict=True)
    gene_counts = {name: len(ids) for name, ids in gene_ids.items()}
    provenance.metadata.update(unreadable=errors, n_genes=gene_counts, n_samples=sample_counts)
    provenance.write_table("genes", {"gene": list(genes), "n_slides": list(slide_counts)})
    logger.info("cohort: %s genes are in the reference and in any of %d slides.", f"{len(genes):,}", len(gene_ids))


def count_slides_per_gene(gene_ids: Mapping[str, set[str]]) -> Counter[str]:
    """Count the slides that have each gene, given the gene IDs by sample. Warn about those with under half of all."""
    slide_counts = Counter(gene_id for ids in gene_ids.values() for gene_id in ids)
    if names := [name for name, ids in gene_ids.items() if 2 * len(ids) < len(slide_counts)]:
        smallest = min(names, key=lambda name: len(gene_ids[name]))
        emit_warning(
            f"{format_name_list(names)} measured under half of the cohort's {len(slide_counts):,} genes; {smallest} "
            f"has the fewest, {len(gene_ids[smallest]):,}. Their proportions are extrapolated to all genes, so a "
            "difference from the other samples can be a panel effect. To compare on one panel, use --include-genes."
        )
    return slide_counts


def _write_models(
    slides: Mapping[str, SpotsSource], sample_counts: Mapping[str, int], is_sweep: bool, provenance: Provenance
) -> None:
    """Pool the training spots, with one slide in memory at a time, and estimate the models on them."""
    config, errors = provenance.context.config, dict[str, str]()

    def add_slide(pool: TrainingPool, name: str) -> int:
        slide, match, references = _read_matched_slide(provenance, name, slides[name])
        return pool.add_slide(slide, load_counts(slide, match.columns, slides[name].fractional_counts), references)

    with time_phase("read"):
        while True:  # a slide with invalid counts causes a second pass, so that it has no effect on the subsample
            names, spot_counts = [name for name in slides if name not in errors], {}
            pool = TrainingPool(sum(sample_counts[name] for name in names), config.seed)
            for name in names:
                with _record_error(errors, name):
                    spot_counts[name] = add_slide(pool, name)
            _validate_any_usable(slides, errors)
            if len(spot_counts) == len(names):
                break
    with time_phase("learn"):
        models = iter_shared_models(pool, config.fit, config.sweep if is_sweep else None)
        path = provenance.staging_directory / SHARED_MODEL_NAME
        write_shared_models(path, pool.gene_ids, pool.n_samples, config.fit, models)
    provenance.metadata.update(unreadable=errors, n_training_spots=spot_counts)
    logger.info(
        "cohort: estimated the shared model on %s spots of %d slides.", f"{sum(spot_counts.values()):,}", len(names)
    )
