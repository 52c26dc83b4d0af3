"""A copy of the slide as `.h5ad`, with an estimate in `obs`, `obsm` and `uns`."""

import shutil
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.analysis.anndata_fields import build_anndata_fields, build_hdf5_keys, find_replaced_fields
from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.datatypes.dataset import InputFormat
from spatialdeconv.datatypes.map_data import SpatialLibraries
from spatialdeconv.datatypes.names import has_duplicates
from spatialdeconv.exporters.hdf5_writer import write_hdf5
from spatialdeconv.exporters.spatial_images import write_libraries
from spatialdeconv.preprocessing.counts import get_count_source
from spatialdeconv.preprocessing.sample_detection import extract_barcodes
from spatialdeconv.preprocessing.spot_matching import match_names
from spatialdeconv.readers.array_store import is_array, is_zarr_store, open_store, read_names
from spatialdeconv.runtime.events import emit_warning
from spatialdeconv.storage.checksums import find_linked_files


def write_h5ad(
    path: Path,
    slide: Slide,
    estimate: ProportionEstimate,
    step_name: str,
    force: bool,
    annotations: Mapping[str, Any],
    libraries: SpatialLibraries,
) -> None:
    """Write `slide` and `estimate`, whose rows are those of `slide.spots`, to the new file `path`.

    An `.h5ad` slide is copied whole. `force` permits replacing elements that the user created in that copy.
    `annotations` are the further `obs` columns of a cohort.
    """
    import anndata.io

    original_rows = _find_original_rows(slide)
    if original_rows is None and slide.files and slide.files[0].suffix.lower() == ".h5ad":
        emit_warning(
            f"{slide.source_name}: cannot be copied whole, because of its AnnData encoding or duplicate barcodes. "
            "The export contains only its counts, gene IDs and coordinates."
        )
    has_links = original_rows is not None and bool(find_linked_files(slide.files[0]))
    if original_rows is not None and not has_links:
        shutil.copyfile(slide.files[0], path)

    def write_content(file: Any, raise_deferred_error: Callable[[], None]) -> None:
        def read_element(key: str) -> Any:
            return anndata.io.read_elem(file[key]) if key in file else None

        if original_rows is None:
            _write_slide(file, slide, annotations, raise_deferred_error)
        elif has_links:  # writing through a copied link would modify the linked file
            with open_store(slide.files[0]) as original:
                file.attrs.update(original.attrs)
                for key in original:
                    original.copy(original[key], file, key, expand_external=True)
                    raise_deferred_error()
        index_key = file["obs"].attrs["_index"]
        obs_names = pd.Index(
            np.asarray(read_element(f"obs/{index_key}"), object), name=None if index_key == "_index" else index_key
        )
        rows = np.arange(len(slide.spots)) if original_rows is None else original_rows
        fields = build_anndata_fields(estimate, obs_names, rows, step_name)
        for key in find_replaced_fields(fields, read_element, slide.source_name, force):
            del file[key]
        for group in {"obsm", "uns"} - set(file):
            anndata.io.write_elem(file, group, {})
        write_libraries(file, libraries)
        columns = [name for name in map(str, file["obs"].attrs["column-order"]) if name in file["obs"]]
        for key, value in fields.items():
            group, name = key.split("/")
            anndata.io.write_elem(file[group], name, value)
            raise_deferred_error()
            if group == "obs":
                columns.append(name)
        file["obs"].attrs["column-order"] = columns

    with warnings.catch_warnings(action="ignore"):  # anndata's notices about encodings and future defaults
        write_hdf5(path, write_content)


def _find_original_rows(slide: Slide) -> np.ndarray | None:
    """Return the spot index, or -1 off tissue, of each row of the slide's file; None if that cannot be copied."""
    if slide.metadata.get("layout") != InputFormat.ANNDATA or is_zarr_store(slide.files[0]):
        return None
    with open_store(slide.files[0]) as root:
        obs = root["obs"]
        if is_array(obs) or obs.attrs.get("encoding-version") != "0.2.0":
            return None
        if "n_off_tissue" not in slide.metadata:
            return np.arange(len(slide.spots))
        index = obs[obs.attrs["_index"]]
        names = read_names(index if is_array(index) else index["values"])
    return None if has_duplicates(names) else match_names(slide.spots, names)[0]


def _write_slide(
    file: Any, slide: Slide, annotations: Mapping[str, Any], raise_deferred_error: Callable[[], None]
) -> None:
    """Write the names, counts and coordinates of `slide` to an empty HDF5 file, one block of counts at a time."""
    import anndata.io

    obs = pd.DataFrame(index=slide.spots.astype(object))
    if slide.samples is not None:
        obs["sample"] = slide.samples
        obs["barcode"] = extract_barcodes(slide.spots, slide.samples).astype(object)
    if annotations:  # a cohort's keys always have the prefix, and a sample name has no colon
        obs["barcode"] = slide.spots.str.replace(r"^[^:]*:", "", regex=True).astype(object)
    for key, values in zip(build_hdf5_keys(list(annotations)), annotations.values(), strict=True):
        if key != "sample":
            obs[f"{key}_" if key in obs or key.startswith(("dominant_type", "share_", "spatialdeconv_")) else key] = (
                values
            )
    gene_names = anndata.utils.make_index_unique(pd.Index(slide.genes["name"].to_numpy()))
    var = pd.DataFrame({"gene_ids": slide.genes["id"].to_numpy()}, gene_names)
    obsm = {} if slide.coordinates is None else {"spatial": slide.coordinates}
    anndata.io.write_elem(file, "/", anndata.AnnData(obs=obs, var=var, obsm=obsm))
    empty_matrix = sp.csr_matrix((0, len(gene_names)), dtype=np.float32)
    anndata.io.write_elem(file, "X", empty_matrix, dataset_kwargs={"indptr_dtype": np.int64, "chunks": (1 << 16,)})
    matrix = anndata.io.sparse_dataset(file["X"])
    for block in get_count_source(slide).iter_blocks():
        matrix.append(sp.csr_matrix(block, dtype=np.float32))
        raise_deferred_error()
