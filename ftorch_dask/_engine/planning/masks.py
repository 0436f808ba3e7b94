"""Land masks, for data that stores land as a number."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from ftorch_dask._engine.planning.inputs import as_dataset
from ftorch_dask._spec.spec import Spec

Mask = xr.DataArray | str | Mapping[str, xr.DataArray | str] | None


def masked(spec: Spec, data: Any, mask: Mask) -> Any:
    """Make each of the spec's inputs that the data has NaN where its mask is False or 0."""
    if mask is None:
        return data
    data = as_dataset(data, spec)
    masks = mask if isinstance(mask, Mapping) else dict.fromkeys(spec.inputs.names, mask)
    found = {name: data[x] if isinstance(x, str) else x for name, x in masks.items()}
    return data.assign(
        {name: data[name].where(x != 0) for name, x in found.items() if name in data}
    )
