"""A job as Dask layers, and the workers that run it."""
