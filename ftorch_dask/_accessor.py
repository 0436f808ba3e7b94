"""``.ftorch`` on Datasets, DataArrays and DataTrees."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import xarray as xr

if TYPE_CHECKING:
    from ftorch_dask.parameterization import Parameterization


@xr.register_dataset_accessor("ftorch")
@xr.register_dataarray_accessor("ftorch")
@xr.register_datatree_accessor("ftorch")
class Accessor:
    def __init__(self, data: xr.Dataset | xr.DataArray | xr.DataTree) -> None:
        self._data = data

    def apply(self, parameterization: Parameterization, **call_options: Any) -> Any:
        """The same as ``parameterization(data, **call_options)``, for method chains."""
        if not hasattr(parameterization, "jacobian"):
            raise TypeError(
                "apply takes a Parameterization: make one with ftorch_dask.Parameterization(model, "
                "inputs, outputs), or read one with ftorch_dask.load(path)."
            )
        return parameterization(self._data, **call_options)
