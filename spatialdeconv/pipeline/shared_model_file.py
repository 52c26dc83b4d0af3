"""The file of a cohort's shared models: a NumPy .npz archive without pickles, read and written one model at a time."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np
import pandas as pd

from spatialdeconv.analysis.shared_model import SharedModels
from spatialdeconv.config.analysis import FitSettings
from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.fit.model_estimation import EstimatedCountModel
from spatialdeconv.sweep.variants import ModelVariant

SHARED_MODEL_NAME = "model.npz"
_HEADER_NAME = "header.json"
_MODEL_SETTINGS = {"model", "platform_factors", "learn_profiles"}


def write_shared_models(
    path: Path,
    gene_ids: pd.Index,
    n_samples: int,
    settings: FitSettings,
    models: Iterable[tuple[ModelVariant, tuple[str, ...], EstimatedCountModel]],
) -> None:
    """Write `models`, as `iter_shared_models` yields them. The file has no timestamps, so reruns keep its checksum."""
    entries = []
    with zipfile.ZipFile(path, "w") as archive:
        for index, (variant, types, model) in enumerate(models):
            entries.append({"variant": astuple(variant), "types": types})
            for name, value in _iter_fields(model, str(index)):
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                    np.save(file, value, allow_pickle=False)
        header = {"gene_ids": gene_ids.tolist(), "n_samples": n_samples, "models": entries}
        header["settings"] = settings.model_dump(include=_MODEL_SETTINGS)
        archive.writestr(zipfile.ZipInfo(_HEADER_NAME), json.dumps(header))


def read_shared_models(path: Path, settings: FitSettings) -> SharedModels:
    """Read the header of a file from `write_shared_models`, which must match `settings`. Models are read on demand."""
    with _open_archive(path) as archive:
        header = json.loads(archive[_HEADER_NAME])
        for key, value in header["settings"].items():
            if getattr(settings, key) != value:
                raise UsageError(f"{path}: was estimated with fit.{key} = {json.dumps(value)}. Use the same setting.")
        entries = {
            ModelVariant(*entry["variant"]): (index, tuple(entry["types"]))
            for index, entry in enumerate(header["models"])
        }
        return SharedModels(
            str(path), pd.Index(header["gene_ids"]), header["n_samples"], partial(_read_model, path, entries)
        )


def _read_model(
    path: Path, entries: Mapping[ModelVariant, tuple[int, tuple[str, ...]]], variant: ModelVariant
) -> tuple[tuple[str, ...], EstimatedCountModel]:
    if variant not in entries:
        raise UsageError(f"{path}: lacks the models of this sweep's variants. Run `sweep` with the cohort's config.")
    index, types = entries[variant]
    with _open_archive(path) as archive:
        return types, _build_instance(EstimatedCountModel, archive, str(index))


@contextmanager
def _open_archive(path: Path) -> Iterator[Mapping[str, Any]]:
    """Open the archive, and convert the errors of any other content within the block to `DataError`."""
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                yield archive
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise DataError(
                f"{path}: is corrupt, or is not a shared model of this release ({error}). Rerun `run` on the cohort, "
                f"and pass its shared/model/{SHARED_MODEL_NAME}."
            ) from error


def _iter_fields(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each array or number in nested dataclasses, omitting None."""
    if is_dataclass(value):
        for field in fields(value):
            yield from _iter_fields(getattr(value, field.name), f"{name}.{field.name}")
    elif value is not None:
        yield name, value


def _build_instance(annotation: Any, archive: Mapping[str, Any], name: str) -> Any:
    """Invert `_iter_fields` for a value of the type `annotation`."""
    options = get_args(annotation) or (annotation,)
    if type(None) in options and not any(key == name or key.startswith(f"{name}.") for key in archive):
        return None
    value_type: type = options[0]
    if not is_dataclass(options[0]):
        array = archive[name]
        return array if array.ndim else array.item()
    field_types = get_type_hints(value_type).items()
    return value_type(**{key: _build_instance(field_type, archive, f"{name}.{key}") for key, field_type in field_types})
