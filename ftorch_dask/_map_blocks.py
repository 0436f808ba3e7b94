"""A model over bare Dask arrays."""

import math
from typing import Any

import dask.array as da
import xarray as xr

from ftorch_dask._engine.planning.plan import plan_inputs
from ftorch_dask._engine.trials import inspect_here
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.variables import Var
from ftorch_dask.parameterization import Parameterization


def map_blocks(model: Any, *arrays: Any, **run_options: Any) -> da.Array | tuple[da.Array, ...]:
    """Apply a model to Dask arrays. Axis 0 is the batch, and the other axes reach the model whole.

    Parameters
    ----------
    model : Model, or any source that Model takes
        The network to run.
    *arrays : dask.array.Array
        One for each argument of ``forward``. Floats are cast to the model's dtype, and integers
        are left as they are.
    **run_options
        As for calling a Parameterization.

    Returns
    -------
    dask.array.Array or tuple
        The lazy result, or a tuple of them for a model with several.

    See Also
    --------
    Parameterization : For labelled data, with scaling and checks.

    Examples
    --------
    >>> map_blocks(torch.nn.Linear(3, 2), da.ones((10, 3), chunks=(5, 3))).chunks
    ((5, 5), (2,))
    """
    lazy = [da.asarray(array) for array in arrays]
    shapes = [array.shape for array in lazy]
    if any(math.isnan(n) for shape in shapes for n in shape):
        raise ValueError("The arrays' chunk sizes are unknown. Call .compute_chunk_sizes() first.")
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(f"The arrays need one length along axis 0, but have shapes {shapes}.")
    inputs, data = [], xr.Dataset()
    for i, x in enumerate(lazy):
        var = _var(f"input{i}", x.ndim, None if x.dtype.kind in "fc" else x.dtype)
        inputs.append(var)
        data[var.name] = ("batch", *var.dims), x
    # A trial on dummy values tells how many results the model has, and their shapes.
    draft = Parameterization(model, inputs, "output")
    job = plan_inputs(draft._spec, data, None, Options.read(**run_options)).job
    trial = inspect_here(job, draft._archive).require_trials(job)[0]
    outputs = [_var(f"output{i}", y.ndim) for i, y in enumerate(trial.results)]
    pairs = zip(outputs, trial.results, strict=True)
    sizes = {dim: n for var, y in pairs for dim, n in zip(var.dims, y.shape[1:], strict=True)}
    named = dict(zip(trial.names, outputs, strict=True)) if trial.names else outputs
    out = Parameterization(draft.model, inputs, named, sizes=sizes)(data, **run_options)
    results = tuple(out[var.name].data for var in outputs)
    return results if len(results) > 1 else results[0]


def _var(name: str, rank: int, dtype: Any = None) -> Var:
    return Var(name, [f"{name} axis {axis}" for axis in range(1, rank)], dtype=dtype)
