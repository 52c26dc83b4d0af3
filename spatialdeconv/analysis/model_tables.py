"""Columns of the `genes` and `types` tables of a fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from spatialdeconv.analysis.results import ModelInputs
from spatialdeconv.fit.model_estimation import EstimatedCountModel
from spatialdeconv.fit.reference_profiles import normalize_columns


def build_gene_statistics(estimated_model: EstimatedCountModel, types: Sequence[str]) -> dict[str, Any]:
    """Return the count model's columns for the shared genes.

    A gene is a marker of a type whose profile exceeds twice the mean of the other types' profiles at that gene.
    """
    profiles, is_used = estimated_model.reference_profiles, estimated_model.model.weights > 0
    maximum = profiles.max(axis=1)
    is_marker = is_used & (maximum * (len(types) - 1) > 2 * (profiles.sum(axis=1) - maximum))
    unexplained_profile = estimated_model.model.unexplained_profile
    return {
        "reason": np.where(is_used, "", "uninformative"),
        "marker_of": np.where(is_marker, np.array(types)[profiles.argmax(axis=1)], ""),
        "platform_factor": estimated_model.platform_factors,
        "overdispersion": estimated_model.dispersion,
        "unexplained_profile": np.zeros(len(profiles)) if unexplained_profile is None else unexplained_profile,
    }


def build_type_statistics(estimated_model: EstimatedCountModel) -> dict[str, Any]:
    """Return the total variation distance by which platform correction, then profile EM, changed each profile."""
    # The profiles of a cohort's sample do not sum to 1 if it lacks some of the cohort's genes.
    uncorrected = normalize_columns(estimated_model.reference_profiles)
    corrected = normalize_columns(uncorrected * estimated_model.platform_factors[:, None])
    return {
        "moved_by_platform": np.abs(corrected - uncorrected).sum(axis=0) / 2,
        "moved_by_learning": np.abs(normalize_columns(estimated_model.model.profiles) - corrected).sum(axis=0) / 2,
    }


def build_gene_table(inputs: ModelInputs, weights: np.ndarray, gene_columns: Mapping[str, Any]) -> pd.DataFrame:
    """Return one row per slide gene, the shared genes first.

    `weights` and `gene_columns` have one entry per shared gene. `gene_columns["reason"]` explains a weight of 0.
    """
    match, genes = inputs.match, inputs.slide.genes
    is_shared = match.columns >= 0
    table = pd.DataFrame({"gene": match.names, "used": weights > 0, "weight": weights, **gene_columns})
    table = table.iloc[match.columns[is_shared]].assign(shared=True, slide_id=genes["id"][is_shared].to_numpy())
    if not is_shared.all():
        unshared = pd.DataFrame({"gene": genes["name"], "slide_id": genes["id"], "reason": match.reasons})
        table = pd.concat([table, unshared[~is_shared].assign(used=False, shared=False, weight=0.0)])
    return table.sort_values(["shared", "gene", "slide_id"], ascending=[False, True, True])
