"""A call over the nodes of a DataTree."""

from collections.abc import Callable, Sequence

import xarray as xr

from ftorch_dask._spec.errors import warn


def map_nodes(
    tree: xr.DataTree, inputs: Sequence[str], call: Callable[[xr.Dataset], xr.Dataset]
) -> xr.DataTree:
    """Apply `call` to each node that has all the `inputs`. The others keep their place, empty."""
    results: dict[str, xr.Dataset | None] = {}
    partial = []
    for path, node in tree.subtree_with_keys:
        results[path], data = None, node.to_dataset()
        if absent := [name for name in inputs if name not in data.variables]:
            if any(name in data.data_vars for name in inputs):
                partial.append(f"{node.path} lacks {absent}")
        elif any(name in node.to_dataset(inherit=False).variables for name in inputs):
            try:
                results[path] = call(data)
            except Exception as error:
                error.add_note(f"That is in the node {node.path}.")
                raise
    if all(result is None for result in results.values()):
        raise ValueError(
            f"No node of the tree has all of {list(inputs)}{''.join(f'; {x}' for x in partial)}. "
            "If they go by other names, pass rename."
        )
    if partial:
        warn(f"These nodes have some of the inputs, and were left out: {'; '.join(partial)}.")
    return xr.DataTree.from_dict(results, name=tree.name)
