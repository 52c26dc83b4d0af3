import anndata
import numpy as np
import pandas as pd
import pytest

from support.vendor_writers import read_reference_from


@pytest.mark.parametrize("n_donors", [3, 20])
def test_design_effect_matches_planted_donor_variance(run_cli, tmp_path, monkeypatch, n_donors):
    monkeypatch.setattr("spatialdeconv.datatypes.count_source.BLOCK_ENTRIES", 20_000)
    rng, cells_per_donor, mean_count, donor_variance = np.random.default_rng(0), 20, 2, 0.1
    donors = np.repeat(np.arange(n_donors), cells_per_donor)
    effects = rng.gamma(1 / donor_variance, donor_variance, (n_donors, 300))[donors]
    counts = rng.poisson(mean_count * np.vstack([effects, np.ones_like(effects), effects]))
    labels = np.repeat(["differing", "equal", "single"], len(donors))
    obs = pd.DataFrame({"cell_type": labels, "donor": np.concatenate([donors, donors, 0 * donors]).astype(str)})
    var = pd.DataFrame(index=[f"g{index}" for index in range(300)])
    anndata.AnnData(counts, obs.rename(index="c{}".format), var).write_h5ad(tmp_path / "cells.h5ad")
    run_cli("build-reference", tmp_path / "cells.h5ad", "--donor", "donor", "-o", tmp_path / "summary.tsv")

    excess = mean_count * donor_variance
    expected = (1 + cells_per_donor * excess) / (1 + excess * (1 - 1 / n_donors))
    actual = read_reference_from(tmp_path / "summary.tsv").design_effects
    np.testing.assert_allclose(actual, [expected, 1, np.nan], rtol=0.15)
