"""The results of `residuals` that rest on marker genes: support for each type, and evidence of a missing type."""

from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis.residual_inputs import ResidualInputs
from spatialdeconv.analysis.residual_tables import GENE_SEPARATOR
from spatialdeconv.datatypes.table_specs import define_table
from spatialdeconv.diagnostics.base import ResidualPrograms
from spatialdeconv.diagnostics.marker_check import check_markers
from spatialdeconv.diagnostics.sampling import shuffle_rows
from spatialdeconv.fit.reference_profiles import ReferenceProfiles
from spatialdeconv.fit.unexplained_profile import NOVEL_GENE_RATIO, has_own_markers

MARKERS_TABLE = define_table(
    "markers",
    "Observed over expected counts of each type's reference markers, where the type is estimated",
    "type support marker_ratio mean_share n_markers genes",
    is_optional=True,
)
MIN_MISSING_FRACTION = 0.01  # of the slide's RNA
_MIN_NOVEL_FRACTION = 0.04  # stricter than in the fit, where a spurious profile costs less than a false finding
_MAX_SAMPLE_ENTRIES = 4_000_000
_N_LISTED_GENES = 5


def build_marker_table(inputs: ResidualInputs, seed: int) -> pd.DataFrame:
    """Check every type of a count model against its markers, on a bounded sample of spots."""
    assert inputs.counts is not None
    counts, reference, factors = inputs.counts, inputs.match.reference, inputs.model.sample_factors
    rows = shuffle_rows(inputs.slide.spots, ~np.isnan(inputs.proportions[:, 0]) & (counts.spot_totals > 0), seed)
    rows = rows[: max(_MAX_SAMPLE_ENTRIES * counts.n_spots // len(counts.values), 1)]
    is_measured = np.ones(counts.n_genes, bool) if factors is None else factors.min(axis=1) > 0.1
    proportions = inputs.proportions[rows]
    checks = check_markers(
        counts.select_spots(rows), proportions, ReferenceProfiles.from_reference(reference), is_measured
    )
    return pd.DataFrame(
        {
            "type": reference.types,
            "support": [str(check.support) for check in checks],
            "marker_ratio": [check.marker_ratio for check in checks],
            "mean_share": proportions.mean(axis=0),
            "n_markers": [len(check.gene_indices) for check in checks],
            "genes": [
                GENE_SEPARATOR.join(inputs.match.names[check.gene_indices[:_N_LISTED_GENES]]) for check in checks
            ],
        }
    )


def find_missing_type(inputs: ResidualInputs, programs: ResidualPrograms) -> dict[str, Any] | None:
    """Describe the RNA that has markers of its own, as a missing type does and a cell state does not.

    The candidates are the fit's unexplained profile and the residual programs. The result has the marker `genes`, the
    `mean_share` of the RNA, and the name of the `program`, which is None for the unexplained profile.
    """
    model, ratios = inputs.model, None if inputs.counts is None else inputs.counts.unexplained_ratios
    candidates: list[tuple[str | None, np.ndarray, np.ndarray]] = list(
        zip(programs.names, programs.profiles.T, programs.proportions.T, strict=True)
    )
    if model.unexplained_profile is not None and ratios is not None:
        candidates.append((None, model.unexplained_profile, ratios / (1 + ratios)))
    for name, profile, fractions in candidates:
        mean_fraction = float(np.nanmean(fractions, dtype=float))
        if mean_fraction >= MIN_MISSING_FRACTION and has_own_markers(profile, model.profiles, _MIN_NOVEL_FRACTION):
            excess = profile - NOVEL_GENE_RATIO * model.profiles.max(axis=1)
            genes = np.argsort(-excess, kind="stable")[: min(_N_LISTED_GENES, np.count_nonzero(excess > 0))]
            return {"genes": inputs.match.names[genes].tolist(), "mean_share": mean_fraction, "program": name}
    return None
