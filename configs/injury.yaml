# A simulated cohort: two sections from each of four control and four injured animals.
samples: ../sample_data/injury/samples.tsv   # its columns `animal` and `condition` annotate the samples

references:
  cortex: {path: ../sample_data/reference.h5ad, label: cell_type}
