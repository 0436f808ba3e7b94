"""A call, from its plan through the Dask graph to the model's forward pass on each batch."""
