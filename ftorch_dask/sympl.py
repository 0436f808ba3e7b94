"""A parameterization inside a sympl or climt model. This needs the ``sympl`` extra."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import sympl
import xarray as xr

from ftorch_dask._checks import enforce
from ftorch_dask._engine.planning import make_plan
from ftorch_dask._engine.planning.ensembles import label_numbers
from ftorch_dask._engine.planning.plan import Plan
from ftorch_dask._engine.worker import run_chunk
from ftorch_dask._grids.boundaries import Boundary
from ftorch_dask._spec.options import Options
from ftorch_dask._spec.variables import Var
from ftorch_dask._workflows.rollout.stepping import as_state
from ftorch_dask.parameterization import Parameterization

__all__ = ["TendencyComponent"]


class TendencyComponent(sympl.TendencyComponent):
    """A sympl component that runs a Parameterization, on the kernel that runs it offline.

    Parameters
    ----------
    param : Parameterization
        Its inputs and tendencies need `units`, which sympl converts the state to.
    tendencies : dict
        From an output's name to the state quantity that it is the tendency of. The other outputs
        are diagnostics.
    rename : dict, optional
        From the spec's names, of variables and dims, to the state's.
    boundary : dict, optional
        For a model with a halo.
    initial : dict, optional
        For a model with `state`: where each such input starts, as a number, or an array of
        (column, *core dims). The component keeps them from each call to the next.
    **run_options
        As for calling `param`. With a `seed`, the draws follow the state's time, so a restarted
        run repeats the unbroken one. Further calls at one time each draw other numbers.

    Examples
    --------
    >>> scheme = Parameterization(torch.nn.ReLU(), Var("T", units="K"), Var("dT", units="K s-1"))
    >>> component = TendencyComponent(scheme, {"dT": "air_temperature"}, {"T": "air_temperature"})
    >>> component.tendency_properties
    {'air_temperature': {'dims': ['*'], 'units': 'K s^-1'}}
    >>> T = sympl.DataArray([2.0], dims="x", attrs={"units": "K"})
    >>> tendencies, diagnostics = component({"time": None, "air_temperature": T})
    >>> tendencies["air_temperature"].values
    array([2.])
    >>> component.array_call({"air_temperature": np.array([2.0])})
    ({'air_temperature': array([2.])}, {})
    """

    input_properties: Any = None
    tendency_properties: Any = None
    diagnostic_properties: Any = None

    def __init__(
        self,
        param: Parameterization,
        tendencies: Mapping[str, str] | None = None,
        rename: Mapping[str, str] | None = None,
        *,
        boundary: Boundary = None,
        initial: Mapping[str, Any] | None = None,
        **run_options: Any,
    ) -> None:
        names = dict(rename or {})
        self._spec, self._archive = param._spec.renamed(names), param._archive
        self._boundary, self._options = boundary, Options.read(**run_options)
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._labels: dict[str, Any] = {}
        self._quantities = {names.get(key, key): value for key, value in (tendencies or {}).items()}
        outputs = self._spec.outputs
        if unknown := [name for name in self._quantities if name not in outputs.names]:
            raise ValueError(f"tendencies has {unknown}, but the outputs are {outputs.names}.")
        if len(set(self._quantities.values())) < len(self._quantities):
            raise ValueError(f"tendencies gives one quantity several outputs: {self._quantities}.")
        self._inputs = self._spec.inputs.listings
        self._memory = {names.get(key, key): value for key, value in (initial or {}).items()}
        if set(self._memory) != set(wanted := list(self._spec.state.values())):
            raise ValueError(
                f"initial has {list(self._memory)}, but the model's state is {wanted}. "
                "Give each its start, such as 0."
            )
        if named := [name for name, x in self._memory.items() if getattr(x, "dims", ())]:
            raise TypeError(
                f"sympl numbers columns in its own way, so the initial {named[0]!r} must be a "
                "number, or a plain array of (column, *core dims)."
            )
        if self._options.members:
            raise ValueError("A coupled model is one member. Give each run a seed of its own.")
        self._time, self._calls = 0, 0  # the latest time, as a number, and the calls at it
        from_sympl = (var for var in self._inputs.values() if var.name not in self._memory)
        self.input_properties = {var.name: self._properties(var) for var in from_sympl}
        self.tendency_properties, self.diagnostic_properties = {}, {}
        for var in outputs.variables:
            if var.name in self._quantities:
                self.tendency_properties[self._quantities[var.name]] = self._properties(var)
            else:
                self.diagnostic_properties[var.name] = self._properties(var, need_units=False)
        super().__init__(name=param.name)

    def __call__(self, state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Give a state's tendencies and diagnostics, and move any memory on by one step."""
        self._labels = self._find_labels(state)  # sympl gives array_call bare arrays
        return super().__call__(state)

    def array_call(self, state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Do the same with bare arrays. sympl calls this, after converting the state.

        They are (column, *core dims, *halo dims), in the spec's units. Tendencies are float64.
        """
        given = {name: np.asarray(state[name]) for name in self.input_properties}
        given |= {name: self._remembered(name, given) for name in self._memory}
        arrays = [given[name] for name in self._spec.inputs.names]
        plan = self._plan(arrays)
        arrays += plan.arrays[len(arrays) :]
        at = self._moment(state.get("time")) if plan.job.options.seed is not None else {}
        results = run_chunk(plan.job, self._archive, arrays, plan.place, at=at)
        triples = zip(self._spec.outputs.variables, plan.job.output_variables, results, strict=True)
        outputs = {
            var.name: plan.horizontal.to_data(variable, values).transpose(*self._dims(var)).data
            for var, variable, values in triples
        }
        for var in (var for var in self._spec.outputs.variables if var.name in self._spec.state):
            old = self._inputs[self._spec.state[var.name]]
            factor, offset = as_state(var, old, xr.Variable((), 0))
            x = outputs[var.name].transpose([self._dims(var).index(dim) for dim in self._dims(old)])
            self._memory[old.name] = x.copy() if (factor, offset) == (1, 0) else x * factor + offset
        # Tendencies are in double precision, since sympl adds other components' into them.
        quantities = self._quantities.items()
        return {to: outputs.pop(name).astype("float64") for name, to in quantities}, outputs

    def _moment(self, time: Any) -> dict[str, int]:
        """Give the labels that this call's draws follow. With no time, calls count as steps."""
        number = 0 if time is None else label_numbers(xr.Variable((), time)).item()
        calls = self._calls if number == self._time else 0
        self._time, self._calls = number, calls + 1
        return {"time": calls} if time is None else {"time": number, "call": calls}

    def _remembered(self, name: str, given: Mapping[str, np.ndarray]) -> np.ndarray:
        """Broadcast a remembered input to as many columns and levels as the other inputs have."""
        sizes = {dim: n for dim, (n, _) in self._spec.declared_sizes().items()}
        for other, x in given.items():
            sizes |= zip(self._dims(self._inputs[other]), x.shape, strict=True)
        var, values = self._inputs[name], np.asarray(self._memory[name])
        dims = self._dims(var)
        if values.ndim != len(dims) and (unknown := [dim for dim in dims if dim not in sizes]):
            raise ValueError(f"To start {name!r} from a number, give {unknown} in sizes=.")
        values = values if values.ndim else values.astype(var.dtype or "float64")
        shape = [sizes.get(dim) or values.shape[axis] for axis, dim in enumerate(dims)]
        return np.broadcast_to(values, shape)

    def _find_labels(self, state: dict[str, Any]) -> dict[str, Any]:
        """Find the state's labels along core dims, if it has any. climt's has none."""
        labels: dict[str, Any] = {}
        for name, var in self._inputs.items():
            indexes = getattr(state.get(name), "indexes", {})
            for dim in (dim for dim in var.dims if dim in indexes):
                if not labels.setdefault(dim, indexes[dim]).equals(indexes[dim]):
                    raise ValueError(f"{name!r} has other labels on {dim!r} than the other inputs.")
        return labels

    def _plan(self, arrays: list[np.ndarray]) -> Plan:
        """Plan and check a call, once for each set of shapes, dtypes and labels."""
        labels = [(dim, *index) for dim, index in self._labels.items()]
        key = (*((array.shape, array.dtype) for array in arrays), *labels)
        if key not in self._plans:
            pairs = zip(self._inputs.values(), arrays, strict=True)
            variables = {var.name: (self._dims(var), x, {"units": var.units}) for var, x in pairs}
            data = xr.Dataset(variables, self._labels)
            plan = make_plan(self._spec, self._archive, data, self._boundary, self._options)
            self._plans[key] = enforce(plan)
        return self._plans[key]

    def _dims(self, var: Var) -> list[str]:
        return ["*", *var.dims, *self._spec.halo_dims(var)]

    def _properties(self, var: Var, need_units: bool = True) -> dict[str, Any]:
        if need_units and not var.units:
            raise ValueError(f"sympl needs the units of {var.name!r}. Give them in its Var.")
        # sympl reads units with pint, which spells "m s-1" as "m s^-1".
        units = re.sub(r"(?<![\d.])([A-Za-z]+)(-?\d+)", r"\1^\2", var.units or "")
        return {"dims": self._dims(var), "units": "dimensionless" if units == "1" else units}
