"""Conversion of parsed R values to NumPy, SciPy and pandas."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.datatypes.names import to_string_index

_VECTOR_TYPES = ("LGL", "INT", "REAL", "STR")


class UnsupportedObjectError(Exception):
    """A valid R object cannot be used. The message continues a sentence that starts with the file name."""


@dataclass(frozen=True)
class RValue:
    """A view of an `rdata.parser.RObject`. A missing slot or element is R's NULL, which is false."""

    node: Any = None

    def __bool__(self) -> bool:
        return self.type_name not in ("NIL", "NILVALUE", "SYM")  # An S4 slot stores NULL as a symbol.

    def __getitem__(self, name: str) -> RValue:
        """Return the attribute or S4 slot `name`."""
        return self._attributes.get(name, RValue())

    @property
    def type_name(self) -> str:
        """The storage type, such as `INT`, `VEC` or `S4`."""
        return "NIL" if self.node is None else self.node.info.type.name

    @property
    def class_name(self) -> str:
        """The first class, or "" if there is no class attribute."""
        return next(iter(self["class"].to_strings()), None) or ""

    @property
    def is_matrix(self) -> bool:
        """Whether this is a dense numeric matrix or a general sparse matrix of the Matrix package."""
        is_dense = self.type_name in ("INT", "REAL") and bool(self["dim"]) and len(self["dim"].node.value) == 2
        return is_dense or self.class_name in ("dgCMatrix", "dgRMatrix", "dgTMatrix", "dgeMatrix")

    @cached_property
    def _attributes(self) -> dict[str, RValue]:
        return dict(_iter_pairlist(self.node and self.node.attributes))

    def to_dict(self) -> dict[str, RValue]:
        """Return the elements of a pairlist, list, SimpleList or DataFrame. Unnamed ones are numbered from 1."""
        if self.type_name == "LIST":
            return dict(_iter_pairlist(self.node))
        if self["listData"]:
            return self["listData"].to_dict()
        elements = self.node.value if self.type_name == "VEC" else []
        names = self["names"].to_strings() or [None] * len(elements)
        pairs = enumerate(zip(names, elements, strict=True), 1)
        return {name or str(number): _resolve(element) for number, (name, element) in pairs}

    def to_strings(self) -> list[str | None]:
        """Return a character vector, or an empty list for any other value."""
        if self.type_name != "STR":
            return []
        # rdata expands a deferred conversion of numbers to nodes, not to strings.
        return [
            item if isinstance(item, str | None) else item.value and item.value.decode() for item in self.node.value
        ]

    def to_names(self) -> pd.Index | None:
        """Return row or column names, or None if there are none. Automatic row names are none."""
        if self.type_name == "INT" and not np.ma.is_masked(self.node.value):
            return to_string_index(np.asarray(self.node.value))
        return to_string_index([name or "" for name in self.to_strings()]) if self.type_name == "STR" else None

    def to_series(self) -> pd.Series | None:
        """Return an atomic vector, a factor or an Rle, or None for any other value."""
        if self.class_name == "Rle" and (values := self["values"].to_series()) is not None:
            return values.repeat(self["lengths"].node.value).reset_index(drop=True)
        if self.type_name not in _VECTOR_TYPES or (self["dim"] and len(self["dim"].node.value) > 1):
            return None
        if self.type_name == "STR":
            return pd.Series(self.to_strings(), dtype="str")
        if self["levels"]:
            codes, levels = pd.factorize(pd.Series(self["levels"].to_strings(), dtype="str"))
            return pd.Series(pd.Categorical.from_codes(np.append(-1, codes)[np.ma.filled(self.node.value, 0)], levels))
        return pd.Series(self.node.value)

    def to_columns(self) -> dict[str, pd.Series]:
        """Return the atomic columns of a data frame."""
        return {name: column for name, value in self.to_dict().items() if (column := value.to_series()) is not None}

    def to_array(self) -> np.ndarray:
        """Return a dense matrix, with NaN for missing values."""
        values = self.node.value
        values = values.astype(np.float64).filled(np.nan) if np.ma.is_masked(values) else np.asarray(values)
        return values.reshape(tuple(self["dim"].node.value), order="F")

    def to_transposed_matrix(self) -> np.ndarray | sp.csr_array:
        """Return the transpose of a matrix, which shares the memory of a dense matrix or a dgCMatrix."""
        if not self.is_matrix:
            raise UnsupportedObjectError(
                f"its counts are a {self.class_name or self.type_name}, which is stored in other files or is not a "
                'numeric matrix. Convert them with as(counts, "dgCMatrix"), and save the object again'
            )
        if not self.class_name.startswith("dg"):
            return self.to_array().T
        shape, values = tuple(self["Dim"].node.value[::-1]), self["x"].node.value
        if self.class_name == "dgeMatrix":
            return values.reshape(shape)
        if self.class_name == "dgTMatrix":
            return sp.csr_array((values, (self["j"].node.value, self["i"].node.value)), shape)
        matrix_type, index_slot = (sp.csr_array, "i") if self.class_name == "dgCMatrix" else (sp.csc_array, "j")
        matrix = matrix_type((values, self[index_slot].node.value, self["p"].node.value), shape)
        matrix.check_format()
        return sp.csr_array(matrix)

    def get_dimension_names(self) -> tuple[pd.Index | None, pd.Index | None]:
        """Return the row names and the column names of a matrix."""
        names = self["Dimnames"] or self["dimnames"]
        row_names, column_names = (_resolve(node).to_names() for node in (names.node.value if names else [None] * 2))
        return row_names, column_names


def _resolve(node: Any) -> RValue:
    return RValue(node and (node.referenced_object or node))


def _iter_pairlist(node: Any) -> Iterator[tuple[str, RValue]]:
    while node is not None and node.info.type.name == "LIST":
        yield _resolve(node.tag).node.value.value.decode(errors="replace") if node.tag else "", _resolve(node.value[0])
        node = node.value[1]
