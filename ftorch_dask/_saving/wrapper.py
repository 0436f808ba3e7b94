"""What stands before and after the model in the file for Fortran. TorchScript compiles it all."""

import torch
from torch import Tensor

from ftorch_dask._spec.entries import members
from ftorch_dask._spec.horizontal import by_dim, ratio
from ftorch_dask._spec.packing import (
    Layout,
    Pack,
    Unpack,
    align,
    cells_of,
    chosen,
    core_shape,
    features,
    join,
    masked,
    places,
    rescaled,
    shape_of,
    split,
)
from ftorch_dask._spec.side import dims_of
from ftorch_dask._spec.spec import Spec

Bounds = list[tuple[int, list[tuple[int, int]], str]]


class Arguments(torch.nn.Module):
    """Checks one tensor for each variable, learns the lengths of dims from them, and packs them.

    `levels` has those of each listing of a variable.
    """

    dims: list[list[str]]
    listed: list[list[str]]
    levels: list[list[int]]
    sizes: dict[str, int]
    bounds: Bounds

    def __init__(
        self, spec: Spec, pack: Pack, levels: list[list[int]], sizes: dict[str, int], bounds: Bounds
    ) -> None:
        super().__init__()
        # A variable that is listed twice comes as it was listed first.
        first = {var.name: var for var in spec.inputs.variables[::-1]}
        self.pack, self.levels, self.sizes, self.bounds = pack, levels, sizes, bounds
        self.names = spec.inputs.names
        self.dims = [list(first[name].dims) for name in self.names]
        self.spatial = [first[name].spatial for name in self.names]
        self.listings = [self.names.index(var.name) for var in spec.inputs.variables]
        self.listed = [list(var.dims) for var in spec.inputs.variables]
        self.rows, self.halo = int(spec.fixed_batch or 0), len(spec.halo)
        self.refuses_nan = spec.missing == "raise"
        self.expectations = []
        for name, dims in zip(self.names, self.dims, strict=True):
            core = [f"{dim}={self.sizes[dim]}" if dim in self.sizes else dim for dim in dims]
            axes = ", ".join(
                [
                    f"batch={self.rows}" if self.rows else "batch",
                    *core,
                    *spec.halo_dims(first[name]),
                ]
            )
            self.expectations.append(f"{name} must be ({axes}), with the others' lengths")

    def forward(self, given: list[Tensor]) -> tuple[list[Tensor], list[Tensor], dict[str, int]]:
        sizes, rows = self.sizes.copy(), self.rows if self.rows > 0 else given[0].size(0)
        given, fields = given.copy(), given[:0]
        for i, spatial in enumerate(self.spatial):
            assert given[i].dim() == 1 + len(self.dims[i]) + (self.halo if spatial else 0), (
                self.expectations[i]
            )
            fields += [given[i]] if spatial else given[:0]
        for i, spatial in enumerate(self.spatial):
            x = given[i] if spatial else given[i].reshape(list(given[i].shape) + [1] * self.halo)
            core = [sizes.setdefault(dim, x.size(1 + j)) for j, dim in enumerate(self.dims[i])]
            shape = shape_of(rows, core, fields[0] if spatial else x, self.halo)
            assert list(x.shape) == shape, self.expectations[i]
            given[i] = x
        variables: list[Tensor] = []
        for i, source in enumerate(self.listings):
            x = chosen(align(given[source], self.dims[source], self.listed[i]), self.levels[i])
            assert not (self.refuses_nan and bool(x.isnan().any())), f"{self.names[source]} has NaN"
            variables.append(x)
        # Fortran's arrays are column-major, and they are the caller's.
        tensors = [
            x.clone(memory_format=torch.contiguous_format)
            for x in self.pack(variables, variables[:0], sizes)
        ]
        for number, bounds, message in self.bounds:
            shape = tensors[number].shape
            assert len(shape) == len(bounds), message
            for axis, (least, most) in enumerate(bounds):
                assert least <= shape[axis] and shape[axis] <= most, message
        return tensors, variables, sizes


class Results(torch.nn.Module):
    """Learns the lengths of new dims from the model's results, checks those, and unpacks them."""

    layouts: list[Layout]
    dims: list[list[str]]
    levels: list[list[int]]
    onto: list[list[str]]
    masks: list[list[int]]
    scales: list[tuple[int, int]]
    unknowns: list[tuple[int, str]]

    def __init__(self, spec: Spec, unpack: Unpack, arguments: Arguments) -> None:
        super().__init__()
        self.unpack, self.layouts = unpack, unpack.layouts
        self.halo, self.missing = len(spec.halo), spec.missing
        self.dims, self.levels = arguments.listed, arguments.levels
        self.onto = [list(var.dims) for var in spec.outputs.variables]
        self.masks = [
            spec.masking(var) if spec.missing == "fill" else list(range(len(self.dims)))
            for var in spec.outputs.variables
        ]
        self.spatial = [var.spatial for var in spec.outputs.variables]
        self.scales = [ratio(by_dim(spec.scale, dim)).as_integer_ratio() for dim in spec.halo]
        self.unknowns = spec.inference_order({*dims_of(spec.inputs.everything), *arguments.sizes})
        self.miscount = f"{spec.name} must return {len(self.layouts)} tensors"
        names = (", ".join(var.name for var in members(x)) for x in spec.outputs.entries)
        self.misfits = [f"{spec.name}'s result does not fit the dims of {each}" for each in names]

    def forward(
        self, found: list[Tensor], given: list[Tensor], sizes: dict[str, int]
    ) -> list[Tensor]:
        assert len(found) == len(self.layouts), self.miscount
        rows, results = given[0].size(0), found.copy()
        for i, layout in enumerate(self.layouts):
            if len(layout.permute) > 0:
                inverse = [layout.permute.index(axis) for axis in range(len(layout.permute))]
                results[i] = results[i].permute(inverse)
            if not layout.spatial:
                results[i] = results[i].reshape(list(results[i].shape) + [1] * self.halo)
        for i, dim in self.unknowns:
            y = results[i].reshape(shape_of(rows, [-1], results[i], self.halo))
            sizes[dim] = _length(dim, self.layouts[i], sizes, y.size(1))
        for i, layout in enumerate(self.layouts):
            y, shape = results[i], [len(layout.variables)] + core_shape(layout.variables[0], sizes)
            if layout.kind == "concat":
                shape = [sum([features(variable, sizes) for variable in layout.variables])]
            shape = shape_of(rows, shape, y, self.halo)
            # A reshape alone would accept a transposed result. Axes of length 1 may come or go.
            wanted = y.new_empty([1]).expand(shape).squeeze().shape
            assert y.squeeze().shape == wanted, self.misfits[i]
            results[i] = y.reshape(shape)
        outputs = self.unpack(results, results[:0], sizes)
        for i, spatial in enumerate(self.spatial):
            y = outputs[i]
            y = self._masked(y, i, given, sizes) if self.missing in ["skip", "fill"] else y
            outputs[i] = y if spatial else y.reshape(y.shape[: y.dim() - self.halo])
        return outputs

    def _masked(self, y: Tensor, number: int, given: list[Tensor], sizes: dict[str, int]) -> Tensor:
        indices: list[Tensor | None] = []
        for i in self.masks[number]:
            levels = self.levels[i]
            indices.append(places(levels, sizes[self.dims[i][0]]) if len(levels) > 0 else None)
        values, dims = (
            [given[i] for i in self.masks[number]],
            [self.dims[i] for i in self.masks[number]],
        )
        mask = masked(values, dims, indices, self.onto[number], self.missing == "fill")
        for i, (up, down) in enumerate(self.scales):  # the model may have shrunk the field
            axis = i - self.halo
            kept = y.size(axis) * down // up
            if self.spatial[number] and mask.size(axis) > 1:
                mask = mask.narrow(axis, (mask.size(axis) - kept) // 2, kept)
        mask = rescaled(mask, cells_of([y], self.halo))
        y = y if y.is_floating_point() or y.is_complex() else y.double()
        return y.masked_fill(mask, float("nan"))


class Splitter(torch.nn.Module):
    """Cuts one tensor of features into whole variables. It can learn the length of one dim."""

    layout: Layout
    sizes: dict[str, int]
    unknown: list[str]

    def __init__(
        self, layout: Layout, sizes: dict[str, int], unknown: list[str], halo: int
    ) -> None:
        super().__init__()
        self.layout, self.sizes, self.unknown, self.halo = layout, sizes, unknown, halo
        self.misfit = "The tensor must be (batch, features), with the features that inspect lists"

    def forward(self, x: Tensor) -> list[Tensor]:
        assert x.dim() == 2 + self.halo, self.misfit
        sizes = self.sizes.copy()
        for dim in self.unknown:
            sizes[dim] = max(1, _length(dim, self.layout, sizes, x.size(1)))
        assert x.size(1) == sum([features(each, sizes) for each in self.layout.variables]), (
            self.misfit
        )
        return split(x, self.layout, sizes, self.halo)


class Joiner(torch.nn.Module):
    """Joins whole variables into one tensor of features."""

    layout: Layout

    def __init__(self, layout: Layout, halo: int) -> None:
        super().__init__()
        self.layout, self.halo = layout, halo

    def forward(self, variables: list[Tensor]) -> Tensor:
        return join(variables, self.layout, cells_of(variables, self.halo))


def _length(dim: str, layout: Layout, sizes: dict[str, int], total: int) -> int:
    """Give the length of `dim` at which a layout has this many features."""
    rest, each = 0, 0
    for variable in layout.variables:
        rest += 0 if dim in variable.dims else features(variable, sizes)
        each += features(variable, sizes) if dim in variable.dims else 0
    return (total - rest) // each
