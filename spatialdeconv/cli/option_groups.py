"""Parameters shared by several commands, each declared once."""

import click

from spatialdeconv.cli.options import PATH_TYPE, ConfigArgument, ConfigOption, build_choice_type, build_output_option
from spatialdeconv.config.choices import GeneAxis, LikelihoodName, ModelName, NeighborMethod, TableFormat


def _build_matrix_options(section: str, flag_prefix: str) -> list[ConfigOption]:
    return [
        ConfigOption(f"{section}.layer", f"{flag_prefix}layer", metavar="NAME"),
        ConfigOption(f"{section}.table", f"{flag_prefix}table", metavar="NAME"),
        ConfigOption(f"{section}.genes_in", f"{flag_prefix}genes-in", type=build_choice_type(GeneAxis)),
        ConfigOption(f"{section}.fractional_counts", f"{flag_prefix}fractional-counts", is_flag=True),
    ]


SPOTS_ARGUMENT = ConfigArgument("spots.path", "spots", type=PATH_TYPE)
OUTPUT_DIRECTORY_OPTION = build_output_option("Output directory.")
OUTPUT_TABLE_OPTION = build_output_option("Output table, ending in .parquet or .tsv.")
ATLAS_ARGUMENT = ConfigArgument("references.*.path", "atlas", type=PATH_TYPE)
SPOTS_OPTION = ConfigOption("spots.path", "--spots", type=PATH_TYPE)
REFERENCE_OPTION = ConfigOption("references.*.path", "-r", "--reference", type=PATH_TYPE)
MODEL_OPTION = ConfigOption("fit.model", "--model", type=build_choice_type(ModelName))
FORCE_OPTION = ConfigOption("force", "--force", is_flag=True)
SCHEDULER_OPTION = ConfigOption("cluster.scheduler", "--scheduler", metavar="ADDRESS")

COMMON_OPTIONS = [
    click.Option(["-c", "--config", "config_path"], type=PATH_TYPE, help="YAML config. Flags override it."),
    ConfigOption("format", "--format", type=build_choice_type(TableFormat)),
    ConfigOption("threads", "--threads", type=int, metavar="N"),
    ConfigOption("seed", "--seed", type=int, metavar="N"),
    click.Option(["-q", "--quiet"], is_flag=True, help="Log only warnings and errors."),
    click.Option(["-v", "--verbose"], is_flag=True, help="Log debug messages, and a traceback on failure."),
]
SLIDE_OPTIONS = [
    ConfigOption("spots.coordinates", "--coordinates", type=PATH_TYPE),
    ConfigOption("spots.coordinate_columns", "--coordinate-columns", metavar="X,Y"),
    ConfigOption("spots.bin_size", "--bin-size", type=float, metavar="SIZE"),
    ConfigOption("spots.segmented", "--segmented", is_flag=True),
    ConfigOption("spots.sample_column", "--sample-column", metavar="COLUMN", multiple=True),
    ConfigOption("spots.one_slide", "--one-slide", is_flag=True),
    *_build_matrix_options("spots", "--"),
]
REFERENCE_OPTIONS = [
    REFERENCE_OPTION,
    ConfigOption("references.*.label", "--label", metavar="COLUMN"),
    ConfigOption("references.*.labels", "--labels", type=PATH_TYPE),
    ConfigOption("references.*.donor", "--donor", metavar="COLUMN"),
    ConfigOption("references.*.classes", "--classes", type=PATH_TYPE),
    ConfigOption("references.*.class_column", "--class-column", metavar="COLUMN"),
    ConfigOption("references.*.rna_per_cell", "--rna-per-cell", type=PATH_TYPE),
    *_build_matrix_options("references.*", "--reference-"),
]
INPUT_OPTIONS = [
    *REFERENCE_OPTIONS,
    ConfigOption("genes.include", "--include-genes", type=PATH_TYPE),
    ConfigOption("genes.exclude", "--exclude-genes", type=PATH_TYPE),
    ConfigOption("genes.orthologs", "--orthologs", type=PATH_TYPE),
    ConfigOption("genes.ignore_case", "--ignore-gene-case", is_flag=True),
    *SLIDE_OPTIONS,
]
GRAPH_OPTIONS = [
    ConfigOption("graphs", "--graph-name", metavar="NAME", help="Name of a graph in the config.  [default: the first]"),
    ConfigOption("graphs.*.neighbors", "--neighbors", type=build_choice_type(NeighborMethod)),
    ConfigOption("graphs.*.k", "-k", "--k", type=int, metavar="N"),
    ConfigOption("graphs.*.radius", "--radius", type=float),
]
MODEL_OPTIONS = [MODEL_OPTION, ConfigOption("fit.gene_weights", "--gene-weights", type=PATH_TYPE)]
FIT_OPTIONS = [
    *MODEL_OPTIONS,
    ConfigOption("fit.platform_factors", "--platform-factors/--no-platform-factors"),
    ConfigOption("fit.learn_profiles", "--learn-profiles/--no-learn-profiles"),
    ConfigOption("fit.shared_model", "--shared-model", type=PATH_TYPE),
    ConfigOption("fit.cell_fractions", "--cell-fractions/--no-cell-fractions"),
]
SMOOTH_OPTIONS = [
    ConfigOption("lambda.value", "--lambda", metavar="auto|NUMBER"),
    ConfigOption("smooth.likelihood", "--likelihood", type=build_choice_type(LikelihoodName)),
    ConfigOption("smooth.adaptive_weights", "--adaptive-weights/--no-adaptive-weights"),
    ConfigOption("smooth.composition_prior", "--composition-prior/--no-composition-prior"),
    ConfigOption("smooth.tolerance", "--tolerance", type=float),
    ConfigOption("smooth.max_iterations", "--max-iterations", type=int, metavar="N"),
]
RESIDUAL_OPTIONS = [
    ConfigOption("residuals.regions", "--regions", type=PATH_TYPE),
    ConfigOption("residuals.region_column", "--region-column", metavar="COLUMN"),
    ConfigOption("residuals.atlas", "--atlas", type=PATH_TYPE),
    ConfigOption("residuals.atlas_label", "--atlas-label", metavar="COLUMN"),
    ConfigOption("residuals.programs", "--programs", type=int, metavar="N"),
    ConfigOption("residuals.flag_rate", "--flag-rate", type=float),
    ConfigOption("residuals.genes", "--for-genes", multiple=True, metavar="A,B"),
    ConfigOption("residuals.spots", "--for-spots", multiple=True, metavar="A,B"),
]
MIN_PROBABILITY_OPTION = ConfigOption("classify.min_probability", "--min-probability", type=float)
CLASSIFY_OPTIONS = [ConfigOption("classify.in_run", "--classify/--no-classify"), MIN_PROBABILITY_OPTION]
EXPRESSION_OPTIONS = [
    ConfigOption("expression.regions", "--regions", type=PATH_TYPE),
    ConfigOption("expression.region_column", "--region-column", metavar="COLUMN"),
    ConfigOption("expression.by", "--by", metavar="COLUMN"),
    ConfigOption("expression.unit", "--unit", metavar="COLUMN"),
    ConfigOption("expression.min_spots", "--min-spots", type=float),
]
COMPARE_OPTIONS = [
    ConfigOption("compare.by", "--by", metavar="COLUMN"),
    ConfigOption("compare.unit", "--unit", metavar="COLUMN"),
    ConfigOption("compare.within", "--within", metavar="REGION"),
    ConfigOption("compare.regions", "--regions", type=PATH_TYPE),
    ConfigOption("compare.region_column", "--region-column", metavar="COLUMN"),
]
NICHE_OPTIONS = [
    ConfigOption("niches.count", "--niche-count", type=int, metavar="N"),
    ConfigOption("niches.hops", "--hops", type=int, metavar="N"),
    ConfigOption("niches.center_samples", "--center-samples", is_flag=True),
    ConfigOption("niches.unit", "--unit", metavar="COLUMN"),
]
SWEEP_OPTIONS = [
    ConfigOption("sweep.product", "--product", is_flag=True),
    ConfigOption("sweep.corrections", "--vary-corrections/--no-vary-corrections"),
    ConfigOption("sweep.leave_one_out", "--leave-one-out", is_flag=True),
    ConfigOption("sweep.bootstraps", "--bootstrap", type=int, metavar="N"),
    ConfigOption("sweep.perturbations", "--perturb", type=int, metavar="N"),
    ConfigOption("sweep.keep_proportions", "--keep-proportions", is_flag=True),
]
IMAGE_OPTIONS = [
    ConfigOption("image.path", "--image", type=PATH_TYPE),
    ConfigOption("image.scale", "--image-scale", type=float, metavar="PIXELS_PER_UNIT"),
    ConfigOption("image.microns_per_unit", "--microns-per-unit", type=float, metavar="SIZE"),
    ConfigOption("image.hide", "--no-image", is_flag=True),
]
# Shared by `run` and `sweep`.
PIPELINE_PARAMETERS = [SPOTS_ARGUMENT, OUTPUT_DIRECTORY_OPTION, *INPUT_OPTIONS, *GRAPH_OPTIONS, *FIT_OPTIONS]
PIPELINE_PARAMETERS += [*SMOOTH_OPTIONS, SCHEDULER_OPTION]
