"""Gene factors of each sample relative to the shared profiles: batch effects, and genes that were not measured."""

import numpy as np

from spatialdeconv.fit.alternating_fit import AlternatingFit
from spatialdeconv.fit.reference_mismatch import ReferenceMismatch, estimate_shift

_MIXTURE_ITERATIONS = 20
_MIN_FACTOR = 1e-6
MIN_MEASURED_FACTOR = 0.5


def estimate_measured_probability(totals: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the probability that a sample measured each gene, by EM on a zero-inflated geometric model.

    An outer join fills unmeasured genes with zeros. The geometric distribution has more zeros than any batch effect
    produces, so the estimated fraction of unmeasured genes is 0 unless there are such genes.

    Parameters
    ----------
    totals, expected
        Shape (n_genes,): the sample's counts, and their expectations if all genes were measured.
    """
    zero_probability, unmeasured_fraction = 1 / (1 + expected), 0.5
    for _ in range(_MIXTURE_ITERATIONS):
        posterior = unmeasured_fraction / (unmeasured_fraction + (1 - unmeasured_fraction) * zero_probability)
        posterior *= totals == 0
        # Genes with few expected counts carry no information on the fraction, and would only slow convergence.
        unmeasured_fraction = np.average(posterior, weights=(1 - zero_probability) ** 4 + 1e-300) * (1 - 1e-9)
    return np.maximum(1 - posterior, _MIN_FACTOR)


def estimate_gene_factors(totals: np.ndarray, expected: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
    """Estimate one sample's factors from its gene totals, shrunk toward 1 by empirical Bayes.

    Without a batch effect beyond sampling noise, the factors of all measured genes are 1, so that a difference in
    composition is not absorbed. All arrays have the shape (n_genes,), and an unmeasured gene gets a factor near 0.
    """
    if not totals.any():
        return np.ones(len(totals))
    measured = estimate_measured_probability(totals, expected * totals.sum() / expected.sum())
    expected = expected * totals.sum() / (measured @ expected)
    shift = estimate_shift(totals, expected, dispersion / (expected + 1), measured > 0.5)
    prior_counts = dispersion / (shift**2 + 1e-12)
    ratios = (totals + prior_counts) / (expected * measured + prior_counts)
    # A larger deficit indicates an absent type. Correcting it would erase the type's markers and let it fill any spot.
    ratios = np.maximum(ratios, MIN_MEASURED_FACTOR)
    return measured * ratios ** ReferenceMismatch(shift).shift_activation


def update_sample_factors(fit: AlternatingFit) -> None:
    """Estimate `fit.sample_factors` at the current proportions, if there are several samples. The caller refits.

    Each sample is compared with the pooled samples, so that their common part is left to the shared profiles.
    """
    if fit.totals.shape[1] == 1:
        return
    expected = fit.profiles @ fit.sum_by_sample(fit.compute_amounts()).T
    measured = np.where(fit.totals > 0, 1, np.minimum(fit.sample_factors, 1))
    expected *= ((fit.totals.sum(axis=1) + 1) / ((expected * measured).sum(axis=1) + 1))[:, None]
    for index, totals in enumerate(fit.totals.T):
        fit.sample_factors[:, index] = estimate_gene_factors(totals, expected[:, index], fit.dispersion)
