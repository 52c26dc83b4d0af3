"""Joins the slides and the estimates of a cohort, under the keys `sample:barcode`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.errors import DataError
from spatialdeconv.preprocessing.counts import get_count_source
from spatialdeconv.runtime.events import emit_warning


@dataclass(frozen=True)
class _ConcatenatedCounts:
    """A `CountSource` that streams the slides in turn, on the union of their genes."""

    slides: Sequence[Slide]
    gene_ids: pd.Index

    def iter_blocks(self) -> Iterator[sp.csr_array]:
        for slide in self.slides:
            columns = self.gene_ids.get_indexer(slide.genes["id"])
            for block in get_count_source(slide).iter_blocks():
                arrays = block.data, columns[block.indices], block.indptr
                yield sp.csr_array(arrays, shape=(block.shape[0], len(self.gene_ids))).sorted_indices()


def concatenate_estimates(estimates: Mapping[str, ProportionEstimate], source_name: str) -> ProportionEstimate:
    """Join the estimates of the named samples. A column that a sample lacks is missing for its spots."""
    parts = list(estimates.values())
    if differing := next((part for part in parts if part.types != parts[0].types), None):
        raise DataError(f"{differing.source_name}: has other types than {parts[0].source_name}. Rerun the cohort.")
    frames = [pd.DataFrame({"status": part.status, **part.spot_columns}) for part in parts]
    table = pd.concat(frames, ignore_index=True).drop(columns="sample", errors="ignore")
    columns = {
        name: values.array if pd.api.types.is_numeric_dtype(values) else pd.Categorical(values)
        for name, values in table.items()
    }
    codes = np.arange(len(parts)).repeat([len(part.spots) for part in parts])
    columns = {"sample": pd.Categorical.from_codes(codes, list(estimates))} | columns
    first_keys, *other_keys = (f"{name}:" + part.spots for name, part in estimates.items())
    proportions = np.vstack([part.proportions for part in parts])
    errors = np.vstack([np.asarray(part.standard_errors) for part in parts])
    arrays = proportions, errors, columns.pop("status")
    return ProportionEstimate(source_name, first_keys.append(other_keys), parts[0].types, *arrays, columns)


def concatenate_slides(slides: Sequence[Slide], estimate: ProportionEstimate) -> Slide:
    """Join `slides`, whose spots are the rows of `estimate`, the output of `concatenate_estimates`."""
    genes = pd.concat([slide.genes[["id", "name"]] for slide in slides]).drop_duplicates("id", ignore_index=True)
    if any(len(slide.genes) < len(genes) for slide in slides):
        emit_warning(
            f"{estimate.source_name}: the samples list different genes. A gene that one lacks has counts of 0."
        )
    coordinates = np.vstack(
        [np.full((len(slide.spots), 2), np.nan) if slide.coordinates is None else slide.coordinates for slide in slides]
    )
    counts, samples = _ConcatenatedCounts(slides, pd.Index(genes["id"])), estimate.spot_columns["sample"]
    return Slide(estimate.source_name, estimate.spots, genes, counts, coordinates, samples)
