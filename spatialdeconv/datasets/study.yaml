# A study of the simulated tissue in sample_data/. Paths are relative to this file, and flags override it.
spots: ../sample_data/spots.h5ad

references:                          # the first is the baseline, and `sweep` compares the others with it
  cortex:
    path: ../sample_data/reference.h5ad
    label: cell_type
  with_fibroblasts:                  # the baseline lacks this type
    base: cortex
    add: ../sample_data/fibroblast.tsv
  no_microglia:
    base: cortex
    drop: [Microglia]

graphs:                              # the first is the default
  layered:
    neighbors: auto                  # or grid, hex, knn, radius, delaunay
    weights:                         # rules multiply
      - {rule: regions, table: ../sample_data/regions.tsv, column: layer, across: 0.05}
  uniform:
    neighbors: auto

lambda:
  value: auto                        # chosen from the grid on held-out counts, or a number
  grid: [0, 1, 3, 10, 30, 100, 300, 1000]

residuals:
  regions: ../sample_data/regions.tsv
  atlas: ../sample_data/atlas.h5ad   # more types, to compare with what is left unexplained
