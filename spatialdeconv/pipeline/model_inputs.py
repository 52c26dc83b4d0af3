"""Assembly of `ModelInputs` from files."""

from spatialdeconv.analysis.results import ModelInputs
from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.shared_model_file import read_shared_models
from spatialdeconv.preprocessing.gene_matching import GeneMatch
from spatialdeconv.readers.annotation_tables import read_gene_weights


def build_model_inputs(provenance: Provenance, slide: Slide, match: GeneMatch) -> ModelInputs:
    """Read the config's gene weights and shared model, if any, and record them and the gene lists in `provenance`."""
    config, gene_weights, shared_models = provenance.context.config, None, None
    provenance.add_gene_lists(config.genes)
    if (path := config.fit.gene_weights) is not None:
        gene_weights = read_gene_weights(path, match.names, match.reference.genes["id"])
        provenance.add_input("gene_weights", [path])
    if (path := config.fit.shared_model) is not None:
        shared_models = read_shared_models(path, config.fit)
        provenance.add_input("shared_model", [path], metadata={"n_samples": shared_models.n_samples})
    return ModelInputs(slide, match, provenance.context.input_cache.read_counts, gene_weights, shared_models)
