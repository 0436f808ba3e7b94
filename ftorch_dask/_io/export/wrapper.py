"""The modules that run before and after the model, in the file for Fortran.

TorchScript compiles them, so they keep to its subset of Python, and their errors are assertions.
"""

import torch
from torch import Tensor

from ftorch_dask._engine import packing
from ftorch_dask._engine.job import Layout
from ftorch_dask._engine.packing import Pack, Split, Unpack, core_shapes, product, shape_of
from ftorch_dask._spec.arguments import dims_of
from ftorch_dask._spec.entries import members
from ftorch_dask._spec.horizontal import by_dim, ratio
from ftorch_dask._spec.spec import Spec

# A tensor's number, the least and greatest length of each axis, and the message if it has others.
Bounds = list[tuple[int, list[tuple[int, int]], str]]


class Arguments(torch.nn.Module):
    """Check one tensor for each variable, learn the lengths of dims from them, and pack them.

    A spec may list a variable more than once. Each listing has its own `levels`.
    """

    dims: list[list[str]]
    listed_dims: list[list[str]]
    levels: list[list[int]]
    sizes: dict[str, int]
    bounds: Bounds

    def __init__(
        self, spec: Spec, pack: Pack, levels: list[list[int]], sizes: dict[str, int], bounds: Bounds
    ) -> None:
        super().__init__()
        first = spec.inputs.listings
        self.pack, self.levels, self.sizes, self.bounds = pack, levels, sizes, bounds
        self.names = spec.inputs.names
        self.dims = [list(first[name].dims) for name in self.names]
        self.spatial = [first[name].spatial for name in self.names]
        self.sources = [self.names.index(var.name) for var in spec.inputs.variables]
        self.listed_dims = [list(var.dims) for var in spec.inputs.variables]
        self.rows, self.halo = int(spec.fixed_batch or 0), len(spec.halo)
        self.refuses_nan = spec.missing == "raise"
        self.misfits, batch = [], f"batch={self.rows}" if self.rows else "batch"
        for name, dims in zip(self.names, self.dims, strict=True):
            core = [f"{dim}={self.sizes[dim]}" if dim in self.sizes else dim for dim in dims]
            axes = ", ".join([batch, *core, *spec.halo_dims(first[name])])
            self.misfits.append(f"{name} must be ({axes}), with the others' lengths")

    def forward(self, given: list[Tensor]) -> tuple[list[Tensor], list[Tensor], dict[str, int]]:
        sizes, rows = self.sizes.copy(), self.rows if self.rows > 0 else given[0].size(0)
        given, fields = given.copy(), given[:0]  # TorchScript knows the type of an empty slice
        for i, spatial in enumerate(self.spatial):
            ndim = 1 + len(self.dims[i]) + (self.halo if spatial else 0)
            assert given[i].dim() == ndim, self.misfits[i]
            if spatial:
                fields.append(given[i])
        for i, spatial in enumerate(self.spatial):
            x = given[i] if spatial else given[i].reshape(list(given[i].shape) + [1] * self.halo)
            core = [sizes.setdefault(dim, x.size(1 + j)) for j, dim in enumerate(self.dims[i])]
            shape = shape_of(rows, core, fields[0] if spatial else x, self.halo)
            assert list(x.shape) == shape, self.misfits[i]
            given[i] = x
        variables: list[Tensor] = []
        for i, source in enumerate(self.sources):
            x = packing.align(given[source], self.dims[source], self.listed_dims[i])
            x = packing.on_levels(x, self.levels[i])
            assert not (self.refuses_nan and bool(x.isnan().any())), f"{self.names[source]} has NaN"
            variables.append(x)
        packed = self.pack(variables.copy(), variables[:0], sizes)
        # Copy, since Fortran's arrays are column-major, and the model might write to them.
        tensors = [x.clone(memory_format=torch.contiguous_format) for x in packed]
        for number, bounds, message in self.bounds:
            shape = tensors[number].shape
            assert len(shape) == len(bounds), message
            for axis, (least, most) in enumerate(bounds):
                assert least <= shape[axis] and shape[axis] <= most, message
        return tensors, variables, sizes


class Results(torch.nn.Module):
    """Learn the lengths of new dims from the model's results, check those, and unpack them."""

    permutes: list[list[int]]
    entry_dims: list[list[list[str]]]
    entry_levels: list[list[list[int]]]
    dims: list[list[str]]
    levels: list[list[int]]
    output_dims: list[list[str]]
    masked_by: list[list[int]]
    scales: list[tuple[int, int]]
    unknowns: list[tuple[int, str]]

    def __init__(
        self, spec: Spec, layouts: list[Layout], unpack: Unpack, arguments: Arguments, packed: bool
    ) -> None:
        super().__init__()
        self.unpack, self.packed, self.kinds = unpack, packed, [x.kind for x in layouts]
        self.entry_dims = [[list(x.core_dims) for x in each.variables] for each in layouts]
        self.entry_levels = [list(map(packing.level_span, each.variables)) for each in layouts]
        self.permutes = [list(x.permute or ()) for x in layouts]
        self.has_halo = [x.spatial for x in layouts]
        self.halo, self.missing = len(spec.halo), spec.missing
        self.dims, self.levels = arguments.listed_dims, arguments.levels
        self.output_dims = [list(var.dims) for var in spec.outputs.variables]
        self.masked_by = [
            spec.masking(var) if spec.missing == "fill" else list(range(len(self.dims)))
            for var in spec.outputs.variables
        ]
        self.spatial = [var.spatial for var in spec.outputs.variables]
        self.scales = [ratio(by_dim(spec.scale, dim)).as_integer_ratio() for dim in spec.halo]
        self.unknowns = spec.inference_order({*dims_of(spec.inputs.everything), *arguments.sizes})
        self.miscount = f"{spec.name} must return {len(self.kinds)} tensors"
        names = (", ".join(var.name for var in members(x)) for x in spec.outputs.entries)
        self.misfits = [f"{spec.name}'s result does not fit the dims of {each}" for each in names]

    def forward(
        self, found: list[Tensor], given: list[Tensor], sizes: dict[str, int]
    ) -> list[Tensor]:
        assert len(found) == len(self.kinds), self.miscount
        rows, results = given[0].size(0), found.copy()
        for i, permute in enumerate(self.permutes):
            if len(permute) > 0:
                results[i] = results[i].permute([permute.index(x) for x in range(len(permute))])
            if not self.has_halo[i]:
                results[i] = results[i].reshape(list(results[i].shape) + [1] * self.halo)
        for number, dim in self.unknowns:
            y = results[number].reshape(shape_of(rows, [-1], results[number], self.halo))
            dims, levels = self.entry_dims[number], self.entry_levels[number]
            sizes[dim] = _length(dim, dims, levels, sizes, y.size(1))
        for i, kind in enumerate(self.kinds):
            y, shapes = results[i], core_shapes(self.entry_dims[i], self.entry_levels[i], sizes)
            shape = [len(shapes)] + shapes[0]
            if kind == "concat":
                shape = [sum([product(each) for each in shapes])]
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
        return [packing.join_features(outputs, self.halo)] if self.packed else outputs

    def _masked(self, y: Tensor, number: int, given: list[Tensor], sizes: dict[str, int]) -> Tensor:
        """Put NaN in an output wherever the inputs that it depends on are missing."""
        inputs, fill = self.masked_by[number], self.missing == "fill"
        indices: list[Tensor | None] = []
        for i in inputs:
            if len(self.levels[i]) > 0:
                indices.append(packing.widening_index(self.levels[i], sizes[self.dims[i][0]]))
            else:
                indices.append(None)
        values, dims = [given[i] for i in inputs], [self.dims[i] for i in inputs]
        mask = packing.output_mask(values, dims, indices, self.output_dims[number], fill)
        for i, (up, down) in enumerate(self.scales):  # the model may have shrunk the field
            axis = i - self.halo
            kept = y.size(axis) * down // up
            if self.spatial[number] and mask.size(axis) > 1:
                mask = mask.narrow(axis, (mask.size(axis) - kept) // 2, kept)
        mask = packing.rescaled(mask, packing.cells_of([y], self.halo))
        y = y if y.is_floating_point() or y.is_complex() else y.double()
        return y.masked_fill(mask, float("nan"))


class Splitter(torch.nn.Module):
    """Cut one tensor of features into whole variables. It can learn the length of one dim."""

    sizes: dict[str, int]
    unknown: list[str]

    def __init__(self, split: Split, sizes: dict[str, int], unknown: list[str]) -> None:
        super().__init__()
        self.split, self.sizes, self.unknown = split, sizes, unknown
        self.misfit = "The tensor must be (batch, features), with the features that inspect lists"

    def forward(self, x: Tensor) -> list[Tensor]:
        assert x.dim() == 2 + self.split.halo, self.misfit
        sizes, dims, levels = self.sizes.copy(), self.split.dims, self.split.levels
        for dim in self.unknown:
            sizes[dim] = max(1, _length(dim, dims, levels, sizes, x.size(1)))
        features = sum([product(shape) for shape in core_shapes(dims, levels, sizes)])
        assert x.size(1) == features, self.misfit
        return self.split(x, sizes)


def _length(
    dim: str, dims: list[list[str]], levels: list[list[int]], sizes: dict[str, int], total: int
) -> int:
    """Give the length of `dim` at which these variables have `total` features between them."""
    rest, each = 0, 0
    for i, shape in enumerate(core_shapes(dims, levels, sizes)):
        rest += 0 if dim in dims[i] else product(shape)
        each += product(shape) if dim in dims[i] else 0
    return (total - rest) // each
