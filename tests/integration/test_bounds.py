import anndata
import numpy as np
import pytest

from spatialdeconv import api, tools
from support.projects import REPOSITORY_ROOT
from support.results import read_result_table

SPOTS_PATH, REFERENCE_PATH = (REPOSITORY_ROOT / "sample_data" / name for name in ("spots.h5ad", "reference.h5ad"))


def read_spot_table(directory, name):
    return read_result_table(directory, name).set_index("spot")


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bounds") / "out"
    api.run(SPOTS_PATH, REFERENCE_PATH, out=directory, until="smooth")
    return directory


@pytest.mark.parametrize("step", ["fit", "smooth"])
def test_written_bounds_contain_estimate(output_directory, step):
    lower, estimate, upper = (
        read_spot_table(output_directory / step, name).dropna()
        for name in ("lower_bounds", "proportions", "upper_bounds")
    )
    assert ((lower >= 0) & (lower <= estimate) & (estimate <= upper) & (upper <= 1) & (lower < upper)).all(axis=None)


def test_smoothing_keeps_shared_errors(output_directory):
    fitted = read_spot_table(output_directory / "fit", "shared_errors").dropna()
    shared, total = (
        read_spot_table(output_directory / "smooth", name).loc[fitted.index]
        for name in ("shared_errors", "standard_errors")
    )
    assert fitted.mean(axis=None) > 0.005
    np.testing.assert_array_equal(shared, fitted)
    assert (shared <= total).all(axis=None)


def test_tools_return_written_tables(output_directory):
    reference = tools.summarize_reference(anndata.read_h5ad(REFERENCE_PATH))
    result = tools.fit_proportions(anndata.read_h5ad(SPOTS_PATH), reference)
    for name in ("lower_bounds", "upper_bounds", "shared_errors"):
        np.testing.assert_allclose(getattr(result, name), read_spot_table(output_directory / "fit", name), atol=1e-6)
