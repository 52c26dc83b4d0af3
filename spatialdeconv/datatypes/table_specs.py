"""Names, descriptions and columns of the tables that `fit`, `smooth` and `sweep` produce."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import pandas as pd

type Columns = Mapping[str, Any] | pd.DataFrame
type OutputTable = tuple[TableSpec, Columns]

CALL_NAMES = ("singlet", "doublet", "mixed", "uncertain")  # values of the `call` column


@dataclass(frozen=True)
class TableSpec:
    """The schema of one output table.

    Attributes
    ----------
    name
        File name without the extension.
    description
        One sentence for the docs and the Parquet metadata.
    columns
        Every fixed column that the table can have.
    has_type_columns
        Whether one column per cell type, or per class, follows the fixed columns.
    is_optional
        Whether the table is written only under some settings.
    """

    name: str
    description: str
    columns: tuple[str, ...]
    has_type_columns: bool = False
    is_optional: bool = False


class AnalysisResult(Protocol):
    """The result of an in-memory operation, as the pipeline stores it."""

    @property
    def metadata(self) -> dict[str, Any]:
        """Top-level entries of run.json."""

    def iter_tables(self) -> Iterator[OutputTable]:
        """Yield each table with its spec, computing derived tables on demand."""

    def format_summary(self) -> str:
        """Return a summary for the log."""


class SpotStatus(StrEnum):
    """Values of the `status` column of a `spots` table."""

    OK = auto()
    NO_COUNTS = auto()
    NO_INFORMATIVE_COUNTS = auto()
    NOT_FINITE = auto()
    NOT_CONVERGED = auto()
    NO_ESTIMATE = auto()
    NOT_PLACED = auto()
    FILLED_FROM_NEIGHBORS = auto()


def define_table(name: str, description: str, columns: str, is_optional: bool = False) -> TableSpec:
    """Define a table with the space-separated fixed `columns`."""
    return TableSpec(name, description, tuple(columns.split()), is_optional=is_optional)


def _define_matrix(name: str, description: str, key_column: str = "spot", is_optional: bool = False) -> TableSpec:
    """Define a table with `key_column` and one column per cell type."""
    return TableSpec(name, description, (key_column,), has_type_columns=True, is_optional=is_optional)


PROPORTIONS_TABLE = _define_matrix("proportions", "RNA proportions over the shared genes")
STANDARD_ERRORS_TABLE = _define_matrix("standard_errors", "Standard errors of the RNA proportions")
LOWER_BOUNDS_TABLE = _define_matrix("lower_bounds", "Lower bounds of the 90% intervals of the RNA proportions")
UPPER_BOUNDS_TABLE = _define_matrix("upper_bounds", "Upper bounds of the 90% intervals of the RNA proportions")
SHARED_ERRORS_TABLE = _define_matrix(
    "shared_errors", "The part of the standard errors that averaging over spots does not reduce", is_optional=True
)
SPOTS_TABLE = define_table(
    "spots",
    "Status, depth, coordinates and dominant type of each spot",
    "spot status total_counts depth unexplained rss x y sample n_neighbors dominant_type margin ambiguous",
)
CELL_FRACTIONS_TABLE = _define_matrix(
    "cell_fractions",
    "Cell fractions, assuming that each cell of a type yields the `rna_per_cell` of fit/types on this slide",
    is_optional=True,
)
CLASS_PROPORTIONS_TABLE = _define_matrix("class_proportions", "RNA proportions summed by class", is_optional=True)
CLASS_ERRORS_TABLE = _define_matrix("class_standard_errors", "Standard errors of the class sums", is_optional=True)
CLASS_SHARED_ERRORS_TABLE = _define_matrix(
    "class_shared_errors", "The part of `class_standard_errors` that is shared between spots", is_optional=True
)
PRESENT_TABLE = _define_matrix("present", "Whether the proportion exceeds the detection threshold of the type")
PROFILES_TABLE = _define_matrix("profiles", "Fitted expression profile of each type", key_column="gene")
SAMPLE_FACTORS_TABLE = define_table(
    "sample_factors", "Gene factors, in one column per sample; near 0 for an unmeasured gene", "gene", is_optional=True
)
GENES_TABLE = define_table(
    "genes",
    "Weight of each slide gene, or the reason why it is unused",
    "gene used weight reason marker_of platform_factor overdispersion unexplained_profile shared slide_id",
)
TYPES_TABLE = define_table(
    "types",
    "Total variation distance of each profile after platform correction and after profile estimation",
    "type class rna_per_cell moved_by_platform moved_by_learning",
)
LAMBDA_TABLE = define_table("lambda", "Validation score of each λ", "lambda score score_error chosen")
WEAKENED_EDGES_TABLE = define_table(
    "weakened_edges",
    "Weight used for each edge that adaptive weights changed; all other edges have the graph's weight",
    "source target weight z_score",
    is_optional=True,
)

_ERROR_TABLES = (STANDARD_ERRORS_TABLE, LOWER_BOUNDS_TABLE, UPPER_BOUNDS_TABLE, SHARED_ERRORS_TABLE)
_ESTIMATE_TABLES = (PROPORTIONS_TABLE, *_ERROR_TABLES, SPOTS_TABLE)
_DERIVED_TABLES = (CELL_FRACTIONS_TABLE, CLASS_PROPORTIONS_TABLE, CLASS_ERRORS_TABLE, CLASS_SHARED_ERRORS_TABLE)
FIT_TABLES = (
    *_ESTIMATE_TABLES,
    PRESENT_TABLE,
    GENES_TABLE,
    PROFILES_TABLE,
    SAMPLE_FACTORS_TABLE,
    TYPES_TABLE,
    *_DERIVED_TABLES,
)
SMOOTH_TABLES = (*_ESTIMATE_TABLES, LAMBDA_TABLE, WEAKENED_EDGES_TABLE, *_DERIVED_TABLES)

VARIANTS_TABLE = define_table(
    "variants",
    "Settings, goodness of fit and distance from the baseline of each variant",
    "variant reference graph lambda corrections factor n_genes held_out_score residual roughness converged "
    "distance dominant_agreement",
)
VERDICTS_TABLE = define_table(
    "types",
    "Sensitivity verdict of each type",
    "type verdict evidence prior_shift reference_shift corrections_shift mean_share mean_range mean_standard_error",
)
COMPOSITION_TABLE = define_table(
    "composition", "Mean proportion of each type in each variant", "variant type mean_share shift residual_change"
)
STABILITY_TABLE = define_table(
    "spots",
    "Stability of each spot across the variants",
    "spot dominant_type dominant_stability least_stable_type range standard_error",
)
RANGES_TABLE = _define_matrix("ranges", "Maximum minus minimum RNA proportion across the variants")
BASELINE_ERRORS_TABLE = _define_matrix("standard_errors", "Standard errors of the baseline's independent fit")
BOUNDARIES_TABLE = define_table(
    "boundaries",
    "Contrast of each boundary in the independent fit, and the λ that halves it",
    "side_a side_b n_edges basis contrast kept_by_baseline fades_at",
)
BOUNDARY_PATHS_TABLE = define_table(
    "boundary_paths", "Contrast of each boundary by graph and λ", "side_a side_b variant graph lambda contrast kept"
)
VARIANT_PROPORTIONS_TABLE = _define_matrix("proportions_{variant}", "RNA proportions of one variant", is_optional=True)
SWEEP_TABLES = (
    *(VARIANTS_TABLE, VERDICTS_TABLE, COMPOSITION_TABLE, STABILITY_TABLE, RANGES_TABLE, BASELINE_ERRORS_TABLE),
    *(BOUNDARIES_TABLE, BOUNDARY_PATHS_TABLE, VARIANT_PROPORTIONS_TABLE),
)
