"""Matching of a matrix with its sidecar files by sample prefix, as in GEO deposits."""

import re
from collections.abc import Sequence
from pathlib import Path

TEXT_SUFFIX_PATTERN = r"\.(csv|tsv|txt)(\.gz)?"


def parse_prefix(path: Path, pattern: str) -> str | None:
    """Return the part of the file name before `pattern`, or None if the name does not end with `pattern`."""
    match = re.fullmatch(f"(.*?)(?:{pattern})", path.name, re.IGNORECASE)
    return match and match[1].strip("_.-")


def match_entries(directory: Path, pattern: str) -> dict[Path, str]:
    """Return the prefix of each non-hidden entry whose name ends with `pattern`, in sorted order."""
    entries = sorted(entry for entry in directory.iterdir() if entry.name[0] != ".") if directory.is_dir() else []
    return {entry: prefix for entry in entries if (prefix := parse_prefix(entry, pattern)) is not None}


def find_sidecar_file(
    matrix_path: Path, matrix_pattern: str, directories: Sequence[Path], patterns: Sequence[str]
) -> Path | None:
    """Find the file that has the prefix of the matrix, or a compatible prefix that fits no other matrix.

    Parameters
    ----------
    matrix_path
        File or directory of the matrix.
    matrix_pattern
        Pattern that follows the prefix in the name of this matrix, and of other samples' matrices.
    directories, patterns
        Search directories and name patterns of the sidecar file, in order of priority.
    """
    matrix_prefix = parse_prefix(matrix_path, matrix_pattern)
    prefix = matrix_path.name if matrix_prefix is None else matrix_prefix
    matches = [item for pattern in patterns for root in directories for item in match_entries(root, pattern).items()]
    if exact_matches := [path for path, file_prefix in matches if file_prefix == prefix]:
        return exact_matches[0]
    compatible = {path: file_prefix for path, file_prefix in matches if _is_compatible_prefix(prefix, file_prefix)}
    if len(set(compatible.values())) != 1:
        return None
    path, file_prefix = next(iter(compatible.items()))
    # Slides of one design share barcodes, so the file of another sample would join without an error.
    other_sample_prefixes = set(match_entries(matrix_path.parent, matrix_pattern).values()) - {prefix}
    return None if any(_is_compatible_prefix(other, file_prefix) for other in other_sample_prefixes) else path


def _is_compatible_prefix(left: str, right: str) -> bool:
    """Return whether the tokens of one prefix start the other: `S1` matches `S1_spatial` but not `S10`."""
    tokens = (re.findall(r"[^\W_]+", prefix) for prefix in (left, right))
    return all(left_token == right_token for left_token, right_token in zip(*tokens, strict=False))
