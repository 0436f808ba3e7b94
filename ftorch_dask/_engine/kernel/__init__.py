"""A job on one chunk, with no scheduler: batches, tiles, threads and streams."""
