"""Removal of genome prefixes and appended IDs from gene names."""

import re
from collections import Counter
from collections.abc import Iterator

import pandas as pd

from spatialdeconv.datatypes.dataset import build_gene_table
from spatialdeconv.preprocessing.name_matching import find_common_prefix
from spatialdeconv.runtime.events import emit_warning

_ID = r"(?:ENS[A-Z]*G\d{6,}(?:\.\d+)?|FBgn\d{7}|WBGene\d{8})"
_COMPOSITE_PATTERNS = (
    re.compile(rf"(?P<name>.+?)[-_.:|; (]+(?P<id>{_ID})\)?"),
    re.compile(rf"(?P<id>{_ID})[-_:|; (]+(?P<name>.+?)\)?"),
    re.compile(r"(?P<name>[^|]+)\|(?P<id>\d+)"),  # an Entrez ID
)
_COMPOSITE_HINT_PATTERN = re.compile(rf"[-_.:|; (]{_ID}|{_ID}[-_:|; (]|\|\d")
_PREFIX_PATTERN = re.compile(r"[A-Za-z][A-Za-z\d.]*[-_:|]+")
_MIN_PREFIX_FRACTION = 0.25  # A reference of two genomes has two prefixes.


def strip_gene_affixes(left: pd.DataFrame, right: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return both gene tables, with the same rows, without the affixes that prevent their genes from matching."""
    n_shared = _count_shared(left, right)
    if n_shared == min(len(left), len(right)):
        return left, right
    left = _strip_table(left, right, n_shared)
    return left, _strip_table(right, left, _count_shared(left, right))


def _strip_table(genes: pd.DataFrame, other: pd.DataFrame, n_shared: int) -> pd.DataFrame:
    if 2 * n_shared < min(len(genes), len(other)):
        candidates = {prefix: _remove_prefix(genes, prefix) for prefix in _iter_prefixes(genes["name"].tolist())}
        overlaps = {prefix: _count_shared(candidate, other) for prefix, candidate in candidates.items()}
        if max(overlaps.values(), default=0) > 2 * n_shared:
            prefix = max(overlaps, key=overlaps.__getitem__)
            emit_warning(f"Ignored the prefix {prefix!r} of gene names; {overlaps[prefix]:,} genes match without it.")
            genes, n_shared = candidates[prefix], overlaps[prefix]
    if not _COMPOSITE_HINT_PATTERN.search("\n".join(genes["name"].tolist())):
        return genes
    split_genes = build_gene_table(
        *zip(*map(_split_composite_name, genes["id"], genes["name"], strict=True), strict=True)
    )
    return split_genes if _count_shared(split_genes, other) > n_shared else genes


def _count_shared(left: pd.DataFrame, right: pd.DataFrame) -> int:
    """Count the genes of `left` whose ID or symbol is an ID or symbol of `right`, ignoring case."""
    names = {name.upper() for column in ("id", "name") for name in right[column].tolist()}
    pairs = zip(left["id"].tolist(), left["name"].tolist(), strict=True)
    return sum(gene_id.upper() in names or name.upper() in names for gene_id, name in pairs)


def _iter_prefixes(names: list[str]) -> Iterator[str]:
    """Yield the frequent prefixes that end in a separator, such as `GRCh38_` and `mm10___`."""
    for token, count in Counter(match[0] for name in names if (match := _PREFIX_PATTERN.match(name))).items():
        if count >= max(2, _MIN_PREFIX_FRACTION * len(names)):
            common_prefix = find_common_prefix([name for name in names if name.startswith(token)])
            yield from (common_prefix[: separator.end()] for separator in re.finditer(r"[-_:|]+", common_prefix))


def _remove_prefix(genes: pd.DataFrame, prefix: str) -> pd.DataFrame:
    return build_gene_table(*([name.removeprefix(prefix) for name in genes[column]] for column in ("id", "name")))


def _split_composite_name(gene_id: str, name: str) -> tuple[str, str]:
    """Return the ID and the symbol of a gene whose name can contain both."""
    for pattern in _COMPOSITE_PATTERNS:
        if match := pattern.fullmatch(name):
            return match["id"] if gene_id == name else gene_id, match["name"]
    return gene_id, name
