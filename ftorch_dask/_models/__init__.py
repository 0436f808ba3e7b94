"""Models: their formats, the cache, recordings of them, and the backends that run those."""
