"""A job as Dask layers."""
