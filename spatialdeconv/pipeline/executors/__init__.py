"""Serial and Dask task executors."""
