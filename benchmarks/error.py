"""Print the RMSE of the Parquet table of proportions in the first argument against that in the second."""

import sys

import numpy as np
import pandas as pd

estimate, truth = (pd.read_parquet(path).set_index("spot") for path in sys.argv[1:])
differences = estimate.reindex_like(truth).fillna(1 / truth.shape[1]) - truth
print(np.sqrt((differences**2).mean(axis=None)))
