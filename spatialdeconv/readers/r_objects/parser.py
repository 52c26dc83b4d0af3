"""Parsing of R's serialization format with rdata. No R code is evaluated.

Importing rdata takes about half a second, so this module is imported only when an R file is read.
"""

import lzma
import struct
import zlib
from compression import bz2, gzip, zstd
from pathlib import Path
from typing import IO, Any

import numpy as np
from rdata.parser import DEFAULT_ALTREP_MAP, RObject, RObjectInfo, RObjectType
from rdata.parser._xdr import ParserXDR

from spatialdeconv.errors import CorruptFileError, DataError

_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"(\xb5/\xfd": zstd.open,
}
_ATTRIBUTES_FLAG = 1 << 9
_LATIN1_FLAG = 1 << 14
_BASE_NAMESPACE_TYPE = 250
_READ_BYTES = 1 << 24
_INTEGER = struct.Struct(">i")
_STRING_HEADER = struct.Struct(">ii")
_EXPORT_HINT = "Save a smaller object, for example with DietSeurat, or write the counts with write10xCounts."


class _StreamParser(ParserXDR):
    """Extends rdata's parser to read from a stream, to decode character vectors in bulk, and to skip raw vectors."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(memoryview(b""), expand_altrep=True, altrep_constructor_dict=DEFAULT_ALTREP_MAP)
        self._stream = file
        self._unread_flags: int | None = None

    def parse_int(self) -> int:
        flags, self._unread_flags = self._unread_flags, None
        return _INTEGER.unpack(self._stream.read(4))[0] if flags is None else flags

    def parse_string(self, length: int) -> bytes:
        return self._stream.read(length)

    def _parse_array_values(self, dtype: Any, length: int) -> np.ndarray:
        if length < 0:
            raise NotImplementedError("a vector has more than 2^31 - 1 elements")
        values = np.empty(length, dtype)  # Pages are allocated only as data arrives, so a false length is harmless.
        step = _READ_BYTES // values.itemsize
        for start in range(0, length, step):
            count = min(step, length - start)
            content = self._stream.read(count * values.itemsize)
            values[start : start + count] = np.frombuffer(content, values.dtype.newbyteorder(">"), count)
        return values

    def parse_R_object(  # noqa: N802 (rdata's name)
        self, reference_list: Any = None, bytecode_rep_list: Any = None, info_int: int | None = None
    ) -> RObject:
        # In byte code, these types mark a cell without flags, which the base class reads.
        if info_int in (2, 6, 21, 239, 240, 243, 244):
            return super().parse_R_object(reference_list, bytecode_rep_list, info_int)
        flags = self.parse_int()
        value: Any = None
        if (object_type := flags & 0xFF) == RObjectType.STR.value:
            value = [self._parse_text() for _ in range(self.parse_int())]
        elif object_type == RObjectType.RAW.value:
            self._parse_array_values(np.uint8, self.parse_int())
        elif object_type == _BASE_NAMESPACE_TYPE:
            object_type = RObjectType.BASEENV.value
        else:
            self._unread_flags = flags
            return super().parse_R_object(reference_list, bytecode_rep_list, info_int)
        attributes = self.parse_R_object(reference_list, bytecode_rep_list) if flags & _ATTRIBUTES_FLAG else None
        return RObject(
            RObjectInfo(RObjectType(object_type), False, attributes is not None, False, 0, 0), value, attributes
        )

    def _parse_text(self) -> str | None:
        flags, length = _STRING_HEADER.unpack(self._stream.read(8))
        return (
            None
            if length < 0
            else self._stream.read(length).decode("latin-1" if flags & _LATIN1_FLAG else "utf-8", "replace")
        )


def parse_r_file(path: Path) -> RObject:
    """Return the object of an .rds file, or the pairlist of the variables of an .RData file."""
    with path.open("rb") as file:
        magic = file.read(8)
    open_file = next((opener for prefix, opener in _OPENERS.items() if magic.startswith(prefix)), open)
    try:
        with open_file(path, "rb") as file:
            if (signature := file.read(2)) == b"RD":
                signature = file.read(5)[3:]
            if signature != b"X\n":
                raise DataError(
                    f"{path}: is not an R object in binary format. Write it with saveRDS(object, file) or save()."
                )
            root = _StreamParser(file).parse_all().object
            file.read(1)  # Reaching the end of the stream verifies its checksum.
            return root
    except (NotImplementedError, KeyError, RecursionError) as error:
        raise DataError(f"{path}: contains an unsupported R structure ({error}). {_EXPORT_HINT}") from error
    except (EOFError, ValueError, IndexError, AssertionError, struct.error) as error:
        raise CorruptFileError.from_cause(path, error) from error
    except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise CorruptFileError.from_cause(path, error) from error
