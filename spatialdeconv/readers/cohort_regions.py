"""One table with the regions of all samples of a cohort, such as the `spots` table of `niches`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.dataset import to_labels
from spatialdeconv.datatypes.names import SPOT_KEYS, validate_unique
from spatialdeconv.preprocessing.name_matching import merge_label_spellings
from spatialdeconv.preprocessing.spot_matching import align_spots
from spatialdeconv.readers.regions import REGION_COLUMNS
from spatialdeconv.readers.tabular.columns import build_columns_error
from spatialdeconv.readers.tabular.table import read_table


@dataclass(frozen=True)
class CohortRegions:
    """The columns of the table, each of shape (n_rows,). Spot names are unique only within a sample."""

    path: Path
    samples: pd.Categorical
    spots: pd.Index
    regions: pd.Categorical

    @classmethod
    def read(cls, path: Path, column: str | None) -> Self:
        """Read the table. `column` selects the labels if it has more than three columns."""
        table = read_table(path, has_header=True)
        sample_column, spot_column = table.find_column("sample"), table.find_column(*SPOT_KEYS)
        if sample_column is None or spot_column is None:
            raise build_columns_error(table, "'sample', 'spot' and 'region', since the input is a cohort")
        others = [table.require_column(column)] if column else table.get_other_columns(sample_column, spot_column)
        label_column = others[0] if len(others) == 1 else table.find_column(*REGION_COLUMNS)
        if label_column is None:
            raise build_columns_error(table, "'region', or --region-column to select one")
        samples, regions = (to_labels(table.get_text(index).to_series()) for index in (sample_column, label_column))
        return cls(path, samples, table.get_keys(spot_column), merge_label_spellings(regions, path))

    def align_to_spots(self, sample: str, spots: pd.Index) -> pd.Categorical:
        """Return the region of each of the `spots` of `sample`. Spots that are absent or unlabeled are NaN."""
        rows, source_name = np.flatnonzero(self.samples == sample), f"{self.path} (sample {sample})"
        validate_unique(self.spots[rows], source_name, "spot")
        indices = align_spots(self.spots[rows], spots, source_name) if len(rows) else np.full(len(spots), -1)
        return self.regions[rows].take(indices, allow_fill=True)
