"""The ``ftorch-dask`` command."""
