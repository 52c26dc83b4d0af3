"""Agreement in composition between the samples of a cohort that share an annotation."""

import numpy as np
import pandas as pd

AGREEMENT_COLUMNS = (
    *("annotation", "n_pairs", "distance_within", "distance_between", "nearest_agreement"),
    *("farthest_a", "farthest_b", "farthest_distance"),
)


def compute_agreement(compositions: pd.DataFrame, annotations: pd.DataFrame) -> pd.DataFrame:
    """Return one row of AGREEMENT_COLUMNS per annotation of which two samples have the same value.

    Distances are total variation: the fraction of RNA that is assigned differently.

    Parameters
    ----------
    compositions
        Shape (n_samples, n_types), indexed by sample.
    annotations
        Text columns, indexed by sample. A blank value matches no other.
    """
    from scipy.spatial.distance import cdist

    distances = cdist(compositions, compositions, "cityblock") / 2
    np.fill_diagonal(distances, np.nan)
    rows = []
    for name, labels in annotations.loc[compositions.index].items():
        codes, _ = pd.factorize(labels.where(labels != ""))
        is_compared = np.outer(codes >= 0, codes >= 0) & ~np.isnan(distances)
        is_same = is_compared & (codes[:, None] == codes)
        if not is_same.any():
            continue
        nearest = np.where(is_compared, distances, np.inf).argmin(axis=1)
        first, second = np.unravel_index(np.where(is_same, distances, -1).argmax(), distances.shape)
        between = distances[is_compared & ~is_same]
        medians = np.median(distances[is_same]), np.median(between) if len(between) else np.nan
        agreement = np.mean((codes[nearest] == codes)[is_same.any(axis=1)]) if len(between) else np.nan
        farthest = compositions.index[first], compositions.index[second], distances[first, second]
        rows.append((name, is_same.sum() // 2, *medians, agreement, *farthest))
    return pd.DataFrame(rows, columns=list(AGREEMENT_COLUMNS))
