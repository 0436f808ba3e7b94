"""What stands before and after the model in the file for Fortran. TorchScript compiles both."""

import torch
from torch import Tensor

from ftorch_dask._spec.entries import members
from ftorch_dask._spec.packing import Layout, align, features, gaps, pack, shape_of, unpack
from ftorch_dask._spec.spec import Spec


class Arguments(torch.nn.Module):
    """Checks one tensor for each variable, learns the lengths of dims from them, and packs them."""

    layouts: list[Layout]
    dims: list[list[str]]
    sizes: dict[str, int]
    bounds: list[tuple[int, list[tuple[int, int]], str]]

    def __init__(
        self,
        spec: Spec,
        layouts: list[Layout],
        bounds: list[tuple[int, list[tuple[int, int]], str]],
    ) -> None:
        super().__init__()
        # A variable that is listed twice comes as it was listed first.
        first = {var.name: var.dims for var in spec.inputs.variables[::-1]}
        self.layouts, self.bounds, self.names = layouts, bounds, spec.inputs.names
        self.dims = [list(first[name]) for name in self.names]
        self.listings = [self.names.index(var.name) for var in spec.inputs.variables]
        self.sizes = {dim: int(n) for dim, (n, _) in spec.declared_sizes().items()}
        self.rows, self.halo, self.missing = (
            int(spec.fixed_batch or 0),
            len(spec.halo),
            spec.missing,
        )
        self.expectations = []
        for name, dims in zip(self.names, self.dims, strict=True):
            core = [f"{dim}={self.sizes[dim]}" if dim in self.sizes else dim for dim in dims]
            axes = ", ".join([f"batch={self.rows}" if self.rows else "batch", *core, *spec.halo])
            self.expectations.append(f"{name} must be ({axes}), with the others' lengths")

    def forward(self, given: list[Tensor]) -> tuple[list[Tensor], list[Tensor], dict[str, int]]:
        sizes, rows = self.sizes.copy(), self.rows if self.rows > 0 else given[0].size(0)
        for i, x in enumerate(given):
            assert x.dim() == 1 + len(self.dims[i]) + self.halo, self.expectations[i]
            core = [sizes.setdefault(dim, x.size(1 + j)) for j, dim in enumerate(self.dims[i])]
            assert list(x.shape) == shape_of(rows, core, given[0], self.halo), self.expectations[i]
            assert self.missing != "raise" or not bool(x.isnan().any()), f"{self.names[i]} has NaN"
        variables: list[Tensor] = []
        tensors: list[Tensor] = []
        for layout in self.layouts:
            for variable in layout.variables:
                source = self.listings[len(variables)]
                variables.append(align(given[source], self.dims[source], variable.dims))
            values = variables[len(variables) - len(layout.variables) :]
            x = pack(values, layout, self.halo, self.missing in ["skip", "fill"])
            # Fortran's arrays are column-major, and they are the caller's.
            tensors.append(x.clone(memory_format=torch.contiguous_format))
        for number, bounds, message in self.bounds:
            assert tensors[number].dim() == len(bounds), message
            for axis, (least, most) in enumerate(bounds):
                assert least <= tensors[number].size(axis) and tensors[number].size(axis) <= most, (
                    message
                )
        return tensors, variables, sizes


class Results(torch.nn.Module):
    """Learns the lengths of new dims from the model's results, checks those, and unpacks them."""

    layouts: list[Layout]
    dims: list[list[str]]
    unknowns: list[tuple[int, str]]

    def __init__(self, spec: Spec, layouts: list[Layout]) -> None:
        super().__init__()
        self.layouts, self.halo, self.missing = layouts, len(spec.halo), spec.missing
        self.dims = [list(var.dims) for var in spec.inputs.variables]
        self.unknowns = spec.inference_order({*spec.inputs.dims, *spec.declared_sizes()})
        self.miscount = f"{spec.name} must return {len(layouts)} tensors"
        names = (", ".join(var.name for var in members(x)) for x in spec.outputs.entries)
        self.misfits = [f"{spec.name}'s result does not fit the dims of {each}" for each in names]

    def forward(
        self, found: list[Tensor], given: list[Tensor], sizes: dict[str, int]
    ) -> list[Tensor]:
        assert len(found) == len(self.layouts), self.miscount
        rows, results = given[0].size(0), [y for y in found]  # noqa: C416
        for i, layout in enumerate(self.layouts):
            if len(layout.permute) > 0:
                inverse = [layout.permute.index(axis) for axis in range(len(layout.permute))]
                results[i] = results[i].permute(inverse)
        for i, dim in self.unknowns:
            y, rest, each = results[i], 0, 0
            for variable in self.layouts[i].variables:
                rest += 0 if dim in variable.dims else features(variable, sizes)
                each += features(variable, sizes) if dim in variable.dims else 0
            sizes[dim] = (y.reshape(shape_of(rows, [-1], y, self.halo)).size(1) - rest) // each
        outputs: list[Tensor] = []
        for i, layout in enumerate(self.layouts):
            y, shape = results[i], [len(layout.variables)] + [sizes[dim] for dim in layout.dims]
            if layout.kind == "concat":
                shape = [sum([features(variable, sizes) for variable in layout.variables])]
            shape = shape_of(rows, shape, y, self.halo)
            # A reshape alone would accept a transposed result. Axes of length 1 may come or go.
            assert y.squeeze().shape == y.new_empty([1]).expand(shape).squeeze().shape, (
                self.misfits[i]
            )
            for j, value in enumerate(unpack(y.reshape(shape), layout, sizes, self.halo)):
                outputs.append(self._masked(value, given, layout.variables[j].dims))
        return outputs

    def _masked(self, y: Tensor, given: list[Tensor], dims: list[str]) -> Tensor:
        if self.missing not in ["skip", "fill"]:
            return y
        mask = gaps(given, self.dims, dims, self.missing == "fill")
        for axis in range(-self.halo, 0):  # the model may have shrunk the field
            mask = mask.narrow(axis, (mask.size(axis) - y.size(axis)) // 2, y.size(axis))
        return (y if y.is_floating_point() or y.is_complex() else y.double()).masked_fill(
            mask, float("nan")
        )
