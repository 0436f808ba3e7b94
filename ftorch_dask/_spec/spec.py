"""Everything about a parameterization except its weights, what makes that invalid, and its repr."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from html import escape
from typing import Any

import numpy as np

from ftorch_dask._spec.arguments import Const, EntryList, dims_of
from ftorch_dask._spec.entries import Entry, Group, Stack, fitting_lengths, members, tensor_axes
from ftorch_dask._spec.errors import one_of, whole_number
from ftorch_dask._spec.horizontal import POINTS, Vectors, axes_of, by_dim, ratio, vector_pairs
from ftorch_dask._spec.outputs import Outputs
from ftorch_dask._spec.variables import Derived, Noise, OutputArgument, Var


@dataclass(frozen=True)
class Spec:
    """The arguments of a Parameterization, checked as far as they can be without data.

    `renamed` sets the last three fields. `staggered` gives the data's dim of cell faces for a halo
    dim, `renamed_axes` the halo's dims for "y" and "x", and `original` the spec as it was given.
    """

    name: str
    inputs: EntryList
    outputs: Outputs
    sizes: Mapping[str, int]
    coords: Mapping[str, np.ndarray]
    missing: str
    halo: Mapping[str, int | None]
    align: int | Mapping[str, int]
    fixed_batch: int | None
    keep_dropout: bool = False
    allow_seams: bool = False
    state: Mapping[str, str] = field(default_factory=dict)
    vectors: Vectors | None = None
    scale: float | Mapping[str, float] = 1
    staggered: Mapping[str, str] = field(default_factory=dict)
    renamed_axes: Mapping[str, str] | None = None
    original: "Spec | None" = None

    def __post_init__(self) -> None:
        _check_numbers(self)
        _check_dims(self)
        _check_inputs(self)
        _check_outputs(self)
        _check_derived_outputs(self)
        _check_state(self)
        _check_grid(self)

    @property
    def variables(self) -> list[Var]:
        """Every variable of the inputs and outputs, derived or not."""
        return self.inputs.all_variables + self.outputs.all_variables

    @property
    def core_dims(self) -> list[str]:
        return dims_of(self.variables)

    @property
    def axes(self) -> Mapping[str, str]:
        """Give the halo's dims for "y" and "x"."""
        return self.renamed_axes or axes_of(self.halo)

    def between(self, at: str) -> list[str]:
        """List the halo dims along which a point lies between the cells' centres."""
        return [self.axes[axis] for axis in POINTS[at] if axis in self.axes]

    def halo_dims(self, var: Var) -> list[str]:
        """Name the data's dims for the halo axes of a variable."""
        faces = {dim: self.staggered.get(dim, dim) for dim in self.between(var.at)}
        return [faces.get(dim, dim) for dim in self.halo if var.spatial]

    def masking(self, output: Var, partial: Collection[str] = ()) -> list[int]:
        """List the positions of the input variables whose NaN masks an output.

        A `partial` one, such as a 1-D latitude, lacks some of the halo's dims, and so has no land.
        """
        given = self.inputs.variables
        if output.mask:
            return [i for i, var in enumerate(given) if var.name == output.mask]
        fields = (var for var in given if var.spatial and var.name not in partial)
        any_at = output.spatial and any(var.at == output.at for var in fields)
        return [i for i, x in enumerate(given) if x.at == output.at or not (x.spatial and any_at)]

    def check_limits(self) -> None:
        """Refuse to run sizes for which even a trial could take gigabytes.

        The limits are just above real use, such as a batch that is a whole quarter-degree globe.
        A spec past them can still be made, so that every stored file opens.
        """
        widths = {dim: int(x) for dim, x in self.halo.items() if x is not None}
        aligns = {dim: int(by_dim(self.align, dim)) for dim in widths}
        window = math.prod(2 * widths[dim] + aligns[dim] for dim in widths)
        rows = int(self.fixed_batch or 1)
        for role, value, most in (
            ("fixed_batch", rows, 1 << 20),
            ("With a halo, fixed_batch", rows * bool(self.halo), 1 << 8),
            ("A width in halo", max(widths.values(), default=0), 1 << 10),
            ("align", max(aligns.values(), default=1), 1 << 8),
            ("The number of cells that halo and align span in a batch", rows * window, 1 << 21),
        ):
            if value > most:
                raise ValueError(
                    f"{role} is {value:,}, and the limit is {most:,}. Use `replace` to give the "
                    "model a dynamic batch, or a halo of None, which keeps a dim whole."
                )

    def declared_sizes(self) -> dict[str, tuple[int, str]]:
        """Give the lengths of core dims that the spec fixes, each with what fixes it."""
        claims = [(dim, n, "sizes") for dim, n in self.sizes.items()]
        claims += [(d, len(x), "coords") for d, x in self.coords.items() if d not in self.halo]
        # These give a number of features, which is used only where nothing else gives the length.
        counts: list[tuple[Entry, int, str]] = []
        for var in self.variables:
            for role, profile in (var.profiles() | {"mean": var.mean, "std": var.std}).items():
                if var.levels and profile.ndim:
                    counts += [(var, len(profile), var.describe(role))] * (len(profile) > 1)
                else:
                    lengths = zip(var.dims, profile.shape, strict=False)
                    claims += [(dim, n, var.describe(role)) for dim, n in lengths if n > 1]
        for entry in self.inputs.entries + self.outputs.entries:
            for role, flat in entry.flat.items() if isinstance(entry, Group) else ():
                counts.append((entry, flat.size, f"the {role} of its {type(entry).__name__}"))
        sizes: dict[str, tuple[int, str]] = {}
        for dim, n, origin in claims:
            first, other = sizes.setdefault(dim, (n, origin))
            if first != n:
                raise ValueError(f"{dim!r} has length {first} in {other} but {n} in {origin}.")
        for entry, count, origin in counts:
            if len(unknown := [x for x in dims_of(members(entry)) if x not in sizes]) == 1:
                known = {dim: n for dim, (n, _) in sizes.items()}
                if len(fits := fitting_lengths(entry, unknown[0], known, count)) == 1:
                    sizes[unknown[0]] = fits[0], origin
        return sizes

    def inference_order(self, known: Iterable[str]) -> list[tuple[int, str]]:
        """Pair each new dim of unknown length with the output tensor that tells it.

        A tensor can tell one length, which may let another tensor tell the next.
        """
        done, order, tensors = set(known), [], self.outputs.tensors
        while unknown := [dim for dim in tensors.dims if dim not in done]:
            for number, entry in enumerate(tensors.entries):
                if len(lacking := {dim for var in members(entry) for dim in var.dims} - done) == 1:
                    order.append((number, min(lacking)))
                    done |= lacking
                    break
            else:
                raise ValueError(
                    f"The lengths of the new dims {unknown} cannot all be inferred from one "
                    f"tensor. Give those that cannot be inferred in sizes=."
                )
        return order

    def mapped(self, change: Callable[[Var], Var]) -> "Spec":
        """Return a copy with every variable changed."""
        inputs = self.inputs.mapped(change, deep=True)
        return replace(self, inputs=inputs, outputs=self.outputs.mapped(change, deep=True))

    def without_derived_outputs(self) -> "Spec":
        """Return a spec for the model alone, which is all that training is about."""
        inputs = replace(self.inputs, extras=(), inherited=self.inputs.first_units)
        tensors = self.outputs.tensors
        names, made = {None, *inputs.names}, {x.name for x in self.outputs.derived}
        dims = {*dims_of(inputs.all_variables), *tensors.dims, *self.halo}
        outputs = Outputs(tensors.entries, tensors.keys)
        pairs = [[x if x in inputs.names else None for x in pair] for pair in self.vectors or ()]
        return replace(
            self,
            inputs=inputs,
            outputs=outputs.mapped(
                lambda var: var if var.mask in names else var.changed(mask=None)
            ),
            sizes={dim: n for dim, n in self.sizes.items() if dim in dims},
            coords={dim: labels for dim, labels in self.coords.items() if dim in dims},
            state={x: old for x, old in self.state.items() if x not in made and old in names},
            vectors=self.vectors and vector_pairs(pairs),
        )

    def renamed(self, given: Mapping[str, Any] | None) -> "Spec":
        """Return a copy with these names replaced. A halo dim may get a pair: centres and faces."""
        if not given:
            return self
        paired = {key: x for key, x in given.items() if isinstance(x, tuple | list)}
        for key, pair in paired.items():
            if key not in self.axes.values() or len(pair) != 2:
                raise ValueError(
                    f"rename has {key!r}: {pair!r}. A pair is the data's dims for cell centres and "
                    f"faces, along one of the horizontal dims {list(self.axes.values())}."
                )
        names = {key: x[0] if key in paired else x for key, x in given.items()}
        staggered = {centre: face for centre, face in paired.values() if face != centre}
        dims = [*self.core_dims, *self.halo]
        known = {*(var.name for var in self.variables), *dims}
        if unknown := [name for name in names if name not in known]:
            raise ValueError(
                f"rename has {unknown}, which {self.name} does not use. Its keys are the spec's "
                f"names, {sorted(known)}, and its values are the data's."
            )
        if merged := _repeats([*(names.get(dim, dim) for dim in dims), *staggered.values()]):
            raise ValueError(f"rename gives several dims the name {merged[0]!r}.")
        if merged := _repeats(_translated(self.outputs.names, names)):
            raise ValueError(f"Outputs need names of their own, but {merged} are repeated.")
        return replace(
            self,
            inputs=self.inputs.mapped(lambda var: _renamed(var, names), deep=True),
            outputs=self.outputs.mapped(lambda var: _renamed(var, names), deep=True),
            sizes=_rekeyed(self.sizes, names),
            coords=_rekeyed(self.coords, names),
            halo=_rekeyed(self.halo, names),
            state={names.get(new, new): names.get(old, old) for new, old in self.state.items()},
            align=_rekeyed(self.align, names),
            scale=_rekeyed(self.scale, names),
            vectors=self.vectors and tuple(_translated(pair, names) for pair in self.vectors),
            staggered=staggered,
            original=self.original or self,
            renamed_axes={axis: names.get(dim, dim) for axis, dim in self.axes.items()},
        )


def _rekeyed(value: Any, names: Mapping[str, str]) -> Any:
    return {names.get(k, k): x for k, x in value.items()} if isinstance(value, Mapping) else value


def _translated(given: Iterable[Any], names: Mapping[str, str]) -> Any:
    return tuple(names.get(each, each) for each in given)


def _renamed(var: Var, names: Mapping[str, str]) -> Var:
    return var.changed(
        name=names.get(var.name, var.name),
        dims=_translated(var.dims, names),
        mask=var.mask and names.get(var.mask, var.mask),
        maps={role: _translated(dims, names) for role, dims in var.maps.items()},
        labels={role: _rekeyed(labels, names) for role, labels in var.labels.items()},
    )


def _repeats(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _check_numbers(spec: Spec) -> None:
    one_of(spec.missing, ("propagate", "skip", "fill", "raise"), "missing")
    one_of(spec.keep_dropout, (True, False), "keep_dropout")
    one_of(spec.allow_seams, (True, False), "allow_seams")
    aligns = list(spec.align.values()) if isinstance(spec.align, Mapping) else [spec.align]
    for each in aligns:
        whole_number(each, "align")
    if spec.fixed_batch is not None:
        whole_number(spec.fixed_batch, "fixed_batch")
    for dim, size in spec.sizes.items():
        whole_number(size, f"sizes[{dim!r}]")
    for dim, width in spec.halo.items():
        if width is not None:
            whole_number(width, f"halo[{dim!r}], unless None or 'auto',", least=0)
    if spec.halo and spec.missing == "skip":
        raise ValueError(
            "missing='skip' drops whole samples, and with a halo a sample is a whole field. "
            "Use missing='fill'."
        )
    if max(aligns, default=1) > 1 and not spec.halo:
        raise ValueError("align places tiles along the halo's dims, so it needs a halo.")


def _check_dims(spec: Spec) -> None:
    core = spec.core_dims
    if both := [dim for dim in spec.halo if dim in core]:
        raise ValueError(f"{both} are halo dims, which every tensor has. List them in no Var.")
    for role, given in (("sizes", spec.sizes), ("coords", spec.coords.keys() - spec.halo.keys())):
        if unknown := [dim for dim in given if dim not in core]:
            raise ValueError(f"{role} has {unknown}, but the core dims are {core}.")
    for dim, labels in spec.coords.items():
        if labels.ndim != 1 or len(np.unique(labels)) < len(labels):
            raise ValueError(f"coords[{dim!r}] must be one-dimensional, with no label repeated.")
    for entry in spec.inputs.entries + spec.outputs.entries:
        axes = tensor_axes(entry, spec.halo)
        order = entry.permute_dims
        if order is not None and len(order) != len(axes):
            raise ValueError(f"permute_dims {order} does not fit a tensor of {axes}.")


def _check_inputs(spec: Spec) -> None:
    if not spec.inputs.names:
        raise ValueError("At least one input must come from the data, to say what the samples are.")
    # Derived outputs may share a draw with each other, and with the model. A spec that is made
    # from the user's `original` may list those among its own inputs.
    taken = [x.name for var in spec.inputs.members for x in var.walk() if isinstance(x, Noise)]
    every = spec.inputs.all_variables
    kinds = {(x.name, x.dims, x.distribution) for x in every if isinstance(x, Noise)}
    if not spec.original and (repeated := _repeats(taken) or _repeats(x[0] for x in kinds)):
        raise ValueError(f"The Noise {repeated} is listed twice, which is two draws. Name each.")
    for entry in spec.inputs.entries:
        if len({str(each.dtype) for each in members(entry) if each.dtype is not None}) > 1:
            raise ValueError(f"One tensor has one dtype, but {entry} asks for several.")


def _check_outputs(spec: Spec) -> None:
    sized = {*dims_of(spec.inputs.all_variables), *spec.declared_sizes()}
    for var in spec.outputs.members:
        if isinstance(var, Noise) or var.training_range:
            what = "has a training_range" if var.training_range else "is Noise"
            raise ValueError(f"The output {var.name!r} {what}, which is for inputs.")
        if var.levels and var.dims[0] not in sized:
            raise ValueError(
                f"{var.name!r} has levels along the new dim {var.dims[0]!r}, so give that dim's "
                "whole length in sizes=."
            )
    if repeated := _repeats(variable.name for variable in spec.outputs.tensors.members):
        raise ValueError(f"Outputs need names of their own, but {repeated} are repeated.")
    for entry in spec.outputs.entries:
        if isinstance(entry, Stack) and any(each.dims != entry.dims for each in entry.variables):
            raise ValueError(f"Every output in {entry} needs the core dims {entry.dims}.")


def _check_derived_outputs(spec: Spec) -> None:
    tensors = spec.outputs.tensors
    if inside := [var.name for var in tensors.members if isinstance(var, Derived)]:
        raise ValueError(f"The derived outputs {inside} have no tensor, so list each on its own.")
    if spec.outputs.entries and not tensors.entries:
        raise ValueError(
            "outputs needs an entry for each of the model's results, which is no Derived."
        )
    for var in spec.outputs.derived:
        if var.has_scaling or var.transform is not None or var.permute_dims:
            raise ValueError(
                f"The derived output {var.name!r} takes no mean, std, transform or permute_dims. "
                "Its function gives it in physical units."
            )
        fields = [x for x in var.of if x.spatial]
        points = {x.at for x in fields if x.name == var.name} or {x.at for x in fields}
        if spec.halo and var.spatial and var.at not in points:
            raise ValueError(
                f"{var.name!r} is at {var.at}, but what it is derived from is not. Give it the "
                "same at= and spatial=."
            )
        scaled = any(by_dim(spec.scale, dim) != 1 for dim in spec.halo)
        if scaled and (given := [x.name for x in fields if not isinstance(x, OutputArgument)]):
            raise ValueError(f"With a scale, {var.name!r} lies on another grid than {given}.")


def _check_state(spec: Spec) -> None:
    outputs = {var.name: var for var in spec.outputs.variables}
    if repeated := _repeats(spec.state.values()):
        raise ValueError(f"state gives the input {repeated[0]!r} several outputs.")
    for new, old in spec.state.items():
        if new not in outputs or old not in spec.inputs.names:
            raise ValueError(
                f"state has {new!r}: {old!r}. Each key must be one of the outputs {list(outputs)}, "
                f"and its value the input that it becomes, among {spec.inputs.names}."
            )
        listings = [var for var in spec.inputs.variables if var.name == old]
        if (levels := outputs[new].levels) and any(var.levels != levels for var in listings):
            raise ValueError(
                f"The state {new!r} is 0 outside its levels, and {old!r} would read that. Give it "
                "the same levels, or advance it by a tendency."
            )
        if (outputs[new].at, outputs[new].spatial) != (listings[0].at, listings[0].spatial):
            raise ValueError(f"The state {new!r} becomes {old!r}: give them one at= and spatial=.")
        if set(outputs[new].dims) != set(dims := listings[0].dims):
            raise ValueError(
                f"The state {new!r} has the core dims {outputs[new].dims}, but it becomes {old!r}, "
                f"which has {dims}. Give them the same dims, and so the same shape."
            )


def _check_grid(spec: Spec) -> None:
    for role in ("align", "scale"):
        value = getattr(spec, role)
        if isinstance(value, Mapping) and (unknown := [x for x in value if x not in spec.halo]):
            raise ValueError(f"{role} has {unknown}, but the halo's dims are {list(spec.halo)}.")
    scales = {dim: ratio(by_dim(spec.scale, dim)) for dim in spec.halo}
    if not spec.halo and (spec.scale not in (1, {}) or spec.vectors):
        raise ValueError("scale and vectors are about the horizontal grid, so they need a halo.")
    for dim, scale in scales.items():
        align, step = by_dim(spec.align, dim), scale.denominator
        if align % step and step % align:
            raise ValueError(f"align is {align}, which does not fit a scale of {scale}.")
    components = [name for pair in spec.vectors or () for name in pair if name is not None]
    if odd := [x for x in components if x not in spec.inputs.names] + _repeats(components):
        raise ValueError(
            f"vectors has {odd[0]!r}, but may name each of the inputs {spec.inputs.names} once. "
            "Outputs need no listing."
        )
    for var in spec.variables:
        _check_grid_position(spec, var)
    for var in spec.outputs.members:
        if var.mask and (var.mask not in spec.inputs.names or spec.missing != "fill"):
            raise ValueError(
                f"The mask of {var.name!r} must be one of the inputs {spec.inputs.names}, with "
                "missing='fill'."
            )
        if any(scales[dim] != 1 for dim in spec.between(var.at)):
            raise ValueError(f"With a scale, outputs lie at T, and {var.name!r} is at {var.at}.")
        if not var.spatial and any(width is not None for width in spec.halo.values()):
            raise ValueError(
                f"The output {var.name!r} is not spatial, so the model must see the whole field: "
                "give every dim a halo of None."
            )
    for entry in spec.outputs.entries:
        if len({var.spatial for var in members(entry)}) > 1:
            raise ValueError(f"The outputs in {entry} must all be spatial, or none of them.")


def _check_grid_position(spec: Spec, var: Var) -> None:
    if var.at != "T" and not spec.halo:
        raise ValueError(f"{var.name!r} is at {var.at}, which needs a halo, if only of width 0.")
    for role, dims in var.maps.items():
        shape = getattr(var, role).shape
        if not dims and len(shape) != len(var.dims) + len(spec.halo):
            raise ValueError(
                f"The {role} of {var.name!r} has shape {shape}. Give a number, or an array with "
                f"one axis for each of its core dims {var.dims}, and for a map, of the halo's."
            )
        if not spec.halo:
            raise ValueError(var.not_core(role, dims))
    if isinstance(var, Derived) and not var.spatial and any(each.spatial for each in var.of):
        raise ValueError(f"{var.name!r} is not spatial, so nothing that it is derived from may be.")
    if var.mask and var not in spec.outputs.members:
        raise ValueError(f"The input {var.name!r} has a mask, which is for outputs.")
    given = [x for x in spec.inputs.variables if x.name == var.name]
    if len({(x.at, x.spatial) for x in given}) > 1:
        raise ValueError(f"Every listing of {var.name!r} needs the same at= and spatial=.")


def spec_as_text(spec: Spec, model: str) -> str:
    lines = [f"<Parameterization {spec.name!r}>", f"Model:   {model}"]
    for title, side in (("Inputs:", spec.inputs), ("Outputs:", spec.outputs)):
        lines.append(title)
        for heading, variables in _arguments(side, spec):
            lines += [f"    {heading}", *(f"        {var!r}" for var in variables)]
    return "\n".join(lines + [f"{key + ':':8} {value}" for key, value in _settings(spec).items()])


def spec_as_html(spec: Spec, model: str) -> str:
    def row(*cells: str, tag: str = "td", span: int = 1) -> str:
        start = f"<{tag} colspan='{span}' style='text-align: left'>"
        return f"<tr>{''.join(f'{start}{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    rows = [row(f"Parameterization {spec.name!r}", tag="th", span=5)]
    rows.append(row(f"Model: {model}", span=5))
    for title, side in (("Inputs", spec.inputs), ("Outputs", spec.outputs)):
        rows.append(row(title, "Variable", "Core dims", "Units", "Settings", tag="th"))
        for heading, variables in _arguments(side, spec):
            rows += [] if variables else [row(heading, span=5)]
            for number, var in enumerate(variables):
                settings = [f"{key}={x}" for key, x in var.settings().items() if key != "units"]
                cells = var.name, ", ".join(var.dims), str(var.units or ""), ", ".join(settings)
                rows.append(row("" if number else heading, *cells))
    rows += [row(f"{key}: {value}", span=5) for key, value in _settings(spec).items()]
    # Jupyter would otherwise typeset text between two dollar signs.
    return f"<table class='tex2jax_ignore mathjax_ignore'>{''.join(rows)}</table>"


def _arguments(side: EntryList, spec: Spec) -> Iterator[tuple[str, tuple[Var, ...]]]:
    """Yield a heading for each of the model's arguments or results, with its variables."""
    rest = ("derived", spec.outputs.derived) if side is spec.outputs else ("also read", side.extras)
    side = spec.outputs.tensors if side is spec.outputs else side
    for place, item in side.signature.items.items():
        key = "{}[{}]".format(*place) if isinstance(place, tuple) else place
        if isinstance(item, Const):
            yield f"{key}: {item!r}", ()
            continue
        entry = side.entries[item]
        names = tensor_axes(entry, spec.halo)
        axes = [names[axis] for axis in entry.permute_dims or range(len(names))]
        flat = entry.flat.items() if isinstance(entry, Group) else ()
        scaling = "".join(f", {role}=<{values.size} values>" for role, values in flat)
        yield f"{key}: ({', '.join(axes)}){scaling}", members(entry)
    if rest[1]:
        yield f"{rest[0]}:", tuple(rest[1])


def _settings(spec: Spec) -> dict[str, object]:
    settings = {
        "Sizes": {dim: n for dim, (n, _) in spec.declared_sizes().items()},
        "Coords": list(spec.coords),
        "Missing": spec.missing,
        "Halo": spec.halo,
        "Align": spec.align != 1 and spec.align,
        "Allow seams": spec.allow_seams,
        "Scale": spec.scale != 1 and spec.scale,
        "Vectors": spec.vectors is not None and str(list(spec.vectors)),
        "Fixed batch": spec.fixed_batch,
        "State": spec.state,
        "Keep dropout": spec.keep_dropout,
    }
    return {key: value for key, value in settings.items() if value}
