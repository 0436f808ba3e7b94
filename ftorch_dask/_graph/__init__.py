"""A job as Dask layers: common chunks, halos and one task a chunk."""
