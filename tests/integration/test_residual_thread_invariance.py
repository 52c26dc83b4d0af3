import anndata
import pandas as pd

from spatialdeconv.diagnostics import residual_sums
from spatialdeconv.numerics import sparse_counts
from spatialdeconv.runtime.threads import map_blocks
from support.projects import SAMPLE_DIRECTORY
from support.results import read_result_table


def test_residuals_are_invariant_to_thread_count_and_gene_order(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sparse_counts, "_ENTRIES_PER_BLOCK", 2000)
    monkeypatch.setattr(residual_sums, "_BLOCK_ENTRIES", 20_000)
    block_counts = []

    def record_block_count(*arguments):
        results = map_blocks(*arguments)
        block_counts.append(len(results))
        return results

    monkeypatch.setattr(residual_sums, "map_blocks", record_block_count)
    spots_path, reference_options = SAMPLE_DIRECTORY / "spots.h5ad", ("-r", SAMPLE_DIRECTORY / "reference.h5ad")
    anndata.read_h5ad(spots_path)[:, ::-1].copy().write_h5ad(tmp_path / "reversed.h5ad")
    run_cli("fit", spots_path, *reference_options, "-o", tmp_path / "fit")
    for thread_count, path in ((1, spots_path), (3, tmp_path / "reversed.h5ad")):
        options = "--spots", path, *reference_options, "--threads", thread_count
        run_cli("residuals", tmp_path / "fit/proportions.parquet", *options, "-o", tmp_path / str(thread_count))
    assert max(block_counts) > 6
    for name in ("spots", "genes", "discrepancy"):
        serial, parallel = read_result_table(tmp_path / "1", name), read_result_table(tmp_path / "3", name)
        pd.testing.assert_frame_equal(serial, parallel, check_exact=True)
