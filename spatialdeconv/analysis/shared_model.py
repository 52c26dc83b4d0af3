"""The count model that the samples of a cohort share: its pooled training spots, and its adaptation to one sample."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.config.analysis import FitSettings, SweepSettings
from spatialdeconv.datatypes.containers import Reference, Slide
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.fit.model_estimation import EstimatedCountModel, adapt_to_samples, estimate_shared_model
from spatialdeconv.fit.subsample import select_training_rows
from spatialdeconv.numerics.hashing import hash_names
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import MAX_GENES, SparseCounts
from spatialdeconv.preprocessing.counts import assign_samples, list_samples
from spatialdeconv.sweep.variants import ModelVariant, build_reference_factories, plan_model_variants


@dataclass(frozen=True)
class SharedModels:
    """The models of a cohort, on the union of its samples' genes. There is more than one only for a sweep.

    Attributes
    ----------
    source_name
        Identifies the models in messages.
    gene_ids
        The reference's ID of each gene, shape (n_genes,).
    n_samples
        The number of samples that the models were estimated on.
    load_model
        Returns the cell types and the model of a variant.
    """

    source_name: str
    gene_ids: pd.Index
    n_samples: int
    load_model: Callable[[ModelVariant], tuple[tuple[str, ...], EstimatedCountModel]]

    def adapt_model(
        self,
        variant: ModelVariant,
        reference: Reference,
        counts: SparseCounts,
        settings: FitSettings,
        spot_hashes: np.ndarray,
        seed: int,
    ) -> EstimatedCountModel:
        """Return the model of `variant` on the genes of one slide, with the factors of that slide's samples.

        Omitting a gene is equivalent to a factor of 0. The profiles are not normalized again, so that proportions
        refer to the RNA of the same genes in every sample. The other parameters are those of `estimate_count_model`.
        """
        types, shared_model = self.load_model(variant)
        if types != reference.types:
            raise DataError(
                f"{self.source_name}: has the cell types {format_name_list(types)}, but {reference.source_name} has "
                f"{format_name_list(reference.types)}. Use the reference of that cohort."
            )
        gene_indices = self.gene_ids.get_indexer(reference.genes["id"])
        if len(unknown_genes := reference.genes["name"][gene_indices < 0]):
            raise DataError(
                f"{self.source_name}: lacks {len(unknown_genes):,} of the slide's genes "
                f"({format_name_list(unknown_genes)}). Pass that cohort's shared/genes table as --include-genes, "
                "and list any that remain in --exclude-genes."
            )
        estimated_model = _select_genes(shared_model, gene_indices)
        # Without platform factors in the shared model, the factors of a sample would replace them.
        if counts.sample_indices is not None or (self.n_samples > 1 and settings.platform_factors):
            return adapt_to_samples(estimated_model, counts, spot_hashes, seed)
        return estimated_model


def _select_genes(estimated_model: EstimatedCountModel, gene_indices: np.ndarray) -> EstimatedCountModel:
    """Return the rows `gene_indices` of every per-gene array."""
    model = estimated_model.model
    unexplained_profile = None if model.unexplained_profile is None else model.unexplained_profile[gene_indices]
    return replace(
        estimated_model,
        model=CountModel(model.profiles[gene_indices], model.weights[gene_indices], unexplained_profile),
        reference_profiles=estimated_model.reference_profiles[gene_indices],
        platform_factors=estimated_model.platform_factors[gene_indices],
        dispersion=estimated_model.dispersion[gene_indices],
    )


@dataclass
class TrainingPool:
    """Accumulates a bounded subsample of each slide's spots, and the references on the union of the slides' genes.

    Attributes
    ----------
    n_samples
        The number of samples in all slides that will be added. They get equal parts of the subsample.
    seed
        Seed of the subsample.
    references
        By name, the baseline first. Their rows are the genes added so far, sorted by the baseline's gene name.
    """

    n_samples: int
    seed: int
    references: dict[str, Reference] = field(default_factory=dict)
    _subsamples: list[tuple[pd.Index, SparseCounts]] = field(default_factory=list)  # with the ID of each column
    _n_added_samples: int = 0

    @property
    def gene_ids(self) -> pd.Index:
        """The baseline reference's ID of each gene, shape (n_genes,)."""
        return pd.Index(next(iter(self.references.values())).genes["id"])

    def add_slide(self, slide: Slide, counts: SparseCounts, references: Mapping[str, Reference]) -> int:
        """Add a subsample of `counts`, whose columns are the rows of every reference, and return its spot count."""
        if not counts.spot_totals.any():
            raise DataError(f"{slide.source_name}: no spot has a count on the genes used. Check the count matrix.")
        counts = assign_samples(counts, slide)
        counts = counts.select_spots(select_training_rows(counts, hash_names(slide.spots), self.seed, self.n_samples))
        sample_indices = np.zeros(counts.n_spots, np.int32) if counts.sample_indices is None else counts.sample_indices
        genes = next(iter(references.values())).genes
        self._add_genes(genes, references)
        counts = replace(counts, sample_indices=sample_indices + self._n_added_samples)
        self._subsamples.append((pd.Index(genes["id"]), counts))
        self._n_added_samples += count_samples(slide)
        return counts.n_spots

    def _add_genes(self, genes: pd.DataFrame, references: Mapping[str, Reference]) -> None:
        if not self.references:
            self.references = dict(references)
            return
        all_genes = pd.concat([next(iter(self.references.values())).genes, genes], ignore_index=True)
        rows = all_genes.drop_duplicates("id").sort_values(["name", "id"]).index.to_numpy()
        if len(rows) > len(self.gene_ids):
            self.references = {
                name: _stack_genes([self.references[name], reference], rows) for name, reference in references.items()
            }

    def build_counts(self) -> SparseCounts:
        """Return the pooled spots on all genes, with zeros for the genes that a sample did not measure."""
        gene_ids, parts = self.gene_ids, []
        if len(gene_ids) > MAX_GENES:
            raise DataError(
                f"The samples have {len(gene_ids):,} genes; the limit is {MAX_GENES:,}. Use --include-genes."
            )
        for sample_gene_ids, counts in self._subsamples:
            arrays = counts.values, gene_ids.get_indexer(sample_gene_ids)[counts.genes], counts.indptr
            parts.append(SparseCounts.from_matrix(sp.csr_array(arrays, shape=(counts.n_spots, len(gene_ids)))))
        indptr = np.concatenate([[0], *(np.diff(part.indptr) for part in parts)]).cumsum()
        genes, values = np.concatenate([part.genes for part in parts]), np.concatenate([part.values for part in parts])
        sample_indices = np.concatenate([np.asarray(counts.sample_indices) for _, counts in self._subsamples])
        return SparseCounts(
            indptr, genes, values, len(gene_ids), sample_indices=sample_indices if self.n_samples > 1 else None
        )


def count_samples(slide: Slide) -> int:
    """Return the number of samples in `slide`, which is at least 1."""
    return len(list_samples(slide)) or 1


def _stack_genes(references: Sequence[Reference], rows: np.ndarray) -> Reference:
    """Concatenate gene subsets of one reference, and select `rows` of the result."""
    genes = pd.concat([reference.genes for reference in references]).iloc[rows].reset_index(drop=True)
    arrays = {
        name: np.concatenate([getattr(reference, name) for reference in references])[rows]
        for name in ("means", "variances")
        if getattr(references[0], name) is not None
    }
    return replace(references[0], genes=genes, **arrays)


def iter_shared_models(
    pool: TrainingPool, settings: FitSettings, sweep_settings: SweepSettings | None = None
) -> Iterator[tuple[ModelVariant, tuple[str, ...], EstimatedCountModel]]:
    """Estimate the baseline model on `pool`, then each model of a sweep, and yield it with its variant and types."""
    counts, baseline = pool.build_counts(), next(iter(pool.references.values()))
    factories, variants = {}, [ModelVariant()]
    if sweep_settings is not None:
        factories = build_reference_factories(pool.references, sweep_settings, pool.seed)
        variants = plan_model_variants([*pool.references, *factories], settings, sweep_settings)
    for variant in variants:
        name = variant.reference
        reference = baseline if name is None else pool.references.get(name) or factories[name]()
        yield variant, reference.types, estimate_shared_model(counts, reference, variant.apply_to(settings))
