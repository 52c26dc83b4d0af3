"""The role of each column of a wide table: key, value or annotation. An unclear role is an error."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.names import GENE_KEYS, SPOT_KEYS, TYPE_KEYS, find_coordinate_columns, normalize_header
from spatialdeconv.errors import DataError
from spatialdeconv.readers.tabular.columns import METADATA_HEADERS
from spatialdeconv.readers.tabular.dialect import is_number
from spatialdeconv.readers.tabular.table import InputTable

# These patterns apply to normalized headers.
_GENE_ANNOTATION_PATTERN = re.compile(
    r".*(entrez|ensembl|refseq|uniprot|hgnc|symbol|biotype|description|accession|synonym).*|"
    r"(gene|ncbi|mgi|probe|transcript|feature|tax)\w*ids?|id|name|alias|notes?|comments?|remarks?|"
    r"(gene|feature)types?|genome|"
    r"(gene|transcript|exon|effective)?(length|width)|chr|chrom|chromosome(name)?|seqnames|strand|band|"
    r"(gene)?(start|end)(pos|position)?|(percentage)?(gene)?gc(content)?"
)
_SUMMARY_PATTERN = re.compile(
    r"(row|overall|grand|base)?(average|avg|means?|median|max|maximum|min|minimum|sums?|totals?)"
    r"(expression|expr|counts?|tpm|cpm|all)?|sd|std|stdev|stddev|var|variance|cv|rank"
)
_SPOT_ANNOTATION_PATTERN = re.compile(
    r"fov|(cell|nucleus)?(area|volume)|n(count|feature)\w+|n(genes|counts|umis?)(bycounts)?|(pct|percent)(counts)?(mt|mito|ribo)"
    r"|(umap|tsne)[12]|seuratclusters|leiden|louvain"
)
# Negative controls of CosMx, MERSCOPE and Xenium.
_CONTROL_PATTERN = re.compile(
    r"(negprb|negative|systemcontrol|falsecode|blank|negcontrol(probe|codeword)|(unassigned|deprecated)codeword)\d+"
)
_KEY_WORDS = {"", "id", "ids", "name", "names", "index", "key", "row", "rownames", "rn", "x", "v1", "unnamed", "sample"}
_KEY_WORDS |= {"entrez", "entrezid", "entrezgene", "level", *SPOT_KEYS, *GENE_KEYS, *TYPE_KEYS}
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|#+)|Err:\d+")
_DECORATED_NUMBER_PATTERN = re.compile(r"[<>~≤≥≈'$€(]\s*[-+]?[\d.,]+\)?|[-+]?(\d*[.,]\d+|\d+\s)\s*[^\d.,].*")
_MAX_OUTER_TEXT_COLUMNS = 30
_MAX_SAMPLE_ROWS = 200
_MIN_ASCENDING_KEYS = 5


class ColumnRole(Enum):
    """The meaning of a column other than the key."""

    VALUE = auto()
    ANNOTATION = auto()  # describes the row, according to its header
    TEXT = auto()  # an annotation with an unrecognized header
    SUMMARY = auto()  # a statistic of the value columns
    CONTROL = auto()  # a negative control probe


@dataclass(frozen=True)
class ColumnRoles:
    """The role of each column by index, except for the key, a row index and blank columns."""

    roles: dict[int, ColumnRole]

    def select(self, *roles: ColumnRole) -> list[int]:
        """Return the indices of the columns that have one of `roles`."""
        return [index for index, role in self.roles.items() if role in roles]


def assign_matrix_roles(
    table: InputTable, key_column: int, has_gene_rows: bool, annotation_names: Iterable[str] = ()
) -> ColumnRoles:
    """Assign a role to each column of a table of counts or signatures.

    Parameters
    ----------
    table, key_column
        The first batch of rows, and the index of its row names.
    has_gene_rows
        The roles depend on the orientation: a cell type can be named `spot`, and a gene `Max`.
    annotation_names
        Columns that the user named as annotations of spots or cells.
    """
    xy_names = (find_coordinate_columns(table.header) or ()) if len(table.header) > 3 else ()
    spot_headers = METADATA_HEADERS - {"", "z"} | {*map(normalize_header, (*annotation_names, *xy_names))}
    candidates = [index for index in table.get_other_columns(key_column) if not table.is_blank_column(index)]
    # Only the outer columns of a wide table can be text. Text elsewhere is reported as an invalid number.
    outer_columns = {*candidates[:_MAX_OUTER_TEXT_COLUMNS], *candidates[-_MAX_OUTER_TEXT_COLUMNS:]}

    def assign_role(index: int) -> ColumnRole:
        header = normalize_header(table.header[index])
        if has_gene_rows:
            if _GENE_ANNOTATION_PATTERN.fullmatch(header):
                return ColumnRole.ANNOTATION
            if _SUMMARY_PATTERN.fullmatch(header):
                return ColumnRole.SUMMARY
        elif header in spot_headers or header == "description" or _SPOT_ANNOTATION_PATTERN.fullmatch(header):
            return ColumnRole.ANNOTATION
        elif _CONTROL_PATTERN.fullmatch(header):
            return ColumnRole.CONTROL
        if index not in outer_columns or not table.is_text_column(index):
            return ColumnRole.VALUE
        if header in GENE_KEYS:
            return ColumnRole.ANNOTATION
        is_value = len(table) <= 2 or has_malformed_numbers(table, index, allow_units=not has_gene_rows)
        return ColumnRole.VALUE if is_value else ColumnRole.TEXT

    roles = {index: assign_role(index) for index in candidates}
    if has_gene_rows and ColumnRole.VALUE not in roles.values():  # A single profile is often headed `mean`.
        roles = {index: ColumnRole.VALUE if role is ColumnRole.SUMMARY else role for index, role in roles.items()}
    return ColumnRoles(roles)


def has_malformed_numbers(table: InputTable, index: int, allow_units: bool = False) -> bool:
    """Return whether a text column has spreadsheet errors or, unless `allow_units`, values such as `0.5 TPM`."""
    sample = [value for value in table.get_text(index)[:_MAX_SAMPLE_ROWS] if value]
    n_errors = sum(_SPREADSHEET_ERROR_PATTERN.fullmatch(value) is not None for value in sample)
    n_decorated = 0 if allow_units else sum(_DECORATED_NUMBER_PATTERN.fullmatch(value) is not None for value in sample)
    return 2 * (n_errors + n_decorated) > len(sample)


def validate_text_columns(table: InputTable, roles: ColumnRoles) -> None:
    """Reject a text column of a table with genes in rows that could be a cell type without usable values."""
    value_columns = roles.select(ColumnRole.VALUE)
    for index in roles.select(ColumnRole.TEXT):
        sample = table.get_text(index)[:_MAX_SAMPLE_ROWS]
        if value_columns[0] < index < value_columns[-1] or sample.nunique() == 1:
            raise DataError(
                f"{table.path}: column {table.header[index]!r} contains text ({sample[0]!r:.60}), so it could be a "
                "cell type without values or an annotation. Fill it with numbers, or remove it."
            )


def validate_key_column(table: InputTable, key_column: int) -> None:
    """Reject a numeric key column unless its header or its ascending order shows that the numbers are names."""
    header = table.header[key_column]
    words = {normalize_header(header), *re.split(r"[\W_]+|(?<=[a-z])(?=I[Dd])", header)}
    if not table.has_header or _KEY_WORDS.intersection(word.lower() for word in words if word or not header):
        return
    sample = table.get_text(key_column)[:_MAX_SAMPLE_ROWS]
    if header == "...1" or not all(map(is_number, sample)):
        return
    if sample.str.isdigit().all():
        steps = np.diff(pd.to_numeric(sample.astype(object)).to_numpy(float))
        if (steps == 1).all() or (len(sample) >= _MIN_ASCENDING_KEYS and (steps > 0).all()):
            return
    raise DataError(
        f"{table.path}: the first column, {header!r}, contains numbers, so the table appears to have no column of "
        "row names. Add a column `spot` or `gene`, or give the first column that header if its numbers are names."
    )
