# A cohort: many slides against one reference. Paths are relative to this file.
#   spatialdeconv run -c configs/cohort.yaml -o out/cohort
samples: samples.tsv                 # or a list: [{name: section_1, spots: a/outs, regions: a.tsv}, ...]

references:
  cortex: {path: ../sample_data/atlas.h5ad, label: cell_type}

# To distribute the samples over batch jobs, install the `cluster` extra and uncomment this.
# cluster:
#   jobqueue:
#     system: slurm                  # or pbs, lsf, sge
#     jobs: 8
#     cores: 4
#     memory: 16GB
#     walltime: "02:00:00"
#     queue: short
