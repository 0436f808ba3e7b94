"""``.ftorch`` on Datasets, DataArrays and DataTrees."""

from typing import Any

import xarray as xr


@xr.register_dataset_accessor("ftorch")
@xr.register_dataarray_accessor("ftorch")
@xr.register_datatree_accessor("ftorch")
class Accessor:
    """The ``.ftorch`` attribute of a Dataset, DataArray or DataTree, which xarray makes."""

    def __init__(self, data: xr.Dataset | xr.DataArray | xr.DataTree) -> None:
        self._data = data

    def apply(self, parameterization: Any, **call_options: Any) -> Any:
        """Call a parameterization on this data, in a method chain.

        Parameters
        ----------
        parameterization : Parameterization
            The model to apply.
        **call_options
            As for calling it.

        Returns
        -------
        Dataset or DataTree
            The same as ``parameterization(data, **call_options)``.

        Examples
        --------
        >>> rectify = Parameterization(torch.nn.ReLU(), "u", "y")
        >>> xr.Dataset({"u": ("x", [-1.0, 2.0])}).ftorch.apply(rectify).y.values
        array([0., 2.])
        """
        if not hasattr(parameterization, "jacobian"):
            raise TypeError(
                "apply takes a Parameterization: make one with ftorch_dask.Parameterization(model, "
                "inputs, outputs), or read one with ftorch_dask.load(path)."
            )
        return parameterization(self._data, **call_options)
