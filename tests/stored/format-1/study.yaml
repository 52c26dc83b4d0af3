# A corner of the simulated tissue, as format 1 stored it.
spots: {path: counts.tsv, coordinates: positions.tsv}
references:
  cortex: signatures.tsv
  neurons: {base: cortex, drop: [Astrocyte]}
graphs:
  near: {weights: [{rule: distance, kernel: gaussian, scale: 1.5}]}
lambda: {value: 3, grid: [0, 3]}
