"""Slides, references, counts and graphs, each read once per command."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.config.inputs import GeneSettings, ReferenceSource, SpotsSource
from spatialdeconv.config.schema import Config
from spatialdeconv.datatypes.containers import Graph, Reference, Slide
from spatialdeconv.datatypes.names import to_arrow_strings
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.preprocessing.counts import load_counts
from spatialdeconv.preprocessing.gene_matching import GeneMatch, match_genes
from spatialdeconv.preprocessing.orthologs import translate_reference
from spatialdeconv.preprocessing.signature_validation import validate_scale_against_slide
from spatialdeconv.readers.annotation_tables import read_gene_list, read_ortholog_columns
from spatialdeconv.readers.edge_list import read_graph
from spatialdeconv.readers.reference import apply_reference_edits, read_reference
from spatialdeconv.readers.slide import read_slide
from spatialdeconv.storage.checksums import ChecksumCache


@dataclass(frozen=True)
class InputCache:
    """Readers that take their defaults from `config` and memoize their results in `entries`."""

    config: Config
    checksums: ChecksumCache
    entries: dict[Hashable, Any]

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the entry for `key`, calling `compute` if there is none."""
        if key not in self.entries:
            self.entries[key] = compute()
        return self.entries[key]

    def read_slide(
        self, source: SpotsSource | None = None, *, allow_any_values: bool = False, cache: bool = True
    ) -> Slide:
        """Read the names and coordinates of a slide. Its counts are read on demand.

        Parameters
        ----------
        source
            Defaults to the config's slide.
        allow_any_values
            Accept values other than raw counts. Later calls return the same cached slide.
        cache
            If False, neither look up nor store the slide.
        """
        source = source or self.config.get_slide()

        def read_uncached() -> Slide:
            return read_slide(
                source, self.config.fit.model == "counts" and not allow_any_values, self._read_known_genes
            )

        return self.get_or_compute(("slide", source.model_dump_json()), read_uncached) if cache else read_uncached()

    def _read_known_genes(self) -> list[str]:
        """List the reference's gene IDs and names, which resolve the orientation of an ambiguous count table."""
        return self.read_reference().genes.to_numpy().ravel().tolist() if self.config.has_reference() else []

    def read_reference(self, source: ReferenceSource | None = None) -> Reference:
        """Read a reference, by default the baseline. References with a common `base` share one read of its file."""
        source = source or self.config.get_reference()
        require_counts = self.config.fit.model == "counts"
        key = ("reference", source.model_dump_json())
        if isinstance(base := source.base, ReferenceSource):
            return self.get_or_compute(
                key, lambda: apply_reference_edits(self.read_reference(base), source, require_counts)
            )
        return self.get_or_compute(key, lambda: read_reference(source, require_counts))

    def read_counts(self, columns: np.ndarray, source: SpotsSource | None = None) -> SparseCounts:
        """Load a slide's counts. `columns`, of shape (n_slide_genes,), is each gene's output column or -1."""
        source = source or self.config.get_slide()
        key = ("counts", source.model_dump_json(), columns.astype(np.int32).tobytes())
        return self.get_or_compute(key, lambda: load_counts(self.read_slide(source), columns, source.fractional_counts))

    def match_genes(self, slide: Slide, reference: Reference, settings: GeneSettings | None = None) -> GeneMatch:
        """Match genes, applying the gene lists and orthologs of `settings`, by default the config's."""
        settings = settings or self.config.genes
        include, exclude = (read_gene_list(path) if path else None for path in (settings.include, settings.exclude))
        if (path := settings.orthologs) is not None:
            reference = translate_reference(reference, slide.genes, read_ortholog_columns(path), path)
        match = match_genes(slide, reference, settings, include=include, exclude=exclude)
        if self.config.fit.model == "counts":
            validate_scale_against_slide(slide, match.reference, match.columns)
        return match

    def read_graph(self, path: Path, spots: pd.Index) -> Graph:
        """Read an edge list, with endpoints as indices into `spots`."""
        key = ("graph", self.checksums.compute([path]))
        cached_spots, graph = self.get_or_compute(key, lambda: (spots, read_graph(path, spots)))
        return graph if to_arrow_strings(cached_spots).equals(to_arrow_strings(spots)) else read_graph(path, spots)

    def store_graph(self, path: Path, spots: pd.Index, graph: Graph) -> None:
        """Cache a graph that was just written to `path`."""
        self.entries["graph", self.checksums.compute([path])] = (spots, graph)
