"""One variable, and what is done to it on its way to a model or back."""

import copy
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from ftorch_dask._spec.dtypes import numpy_dtype
from ftorch_dask._spec.errors import one_of
from ftorch_dask._spec.functions import name_of
from ftorch_dask._spec.horizontal import POINTS, horizontal_axis

_Function = Callable[..., Any]
_Pair = tuple[Any, Any]
_ROLES = {"mean": "mean", "std": "std", "low": "training_range", "high": "training_range"}


class Immutable:
    """A base for the objects that a Parameterization hands out, so that nobody can change it."""

    def changed(self, **attributes: Any) -> Self:
        """Return a copy with these attributes, which are not checked."""
        return copy.copy(self)._set(**attributes)

    def _set(self, **attributes: Any) -> Self:
        vars(self).update(_protected(attributes))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set(**state)  # Unpickled arrays would otherwise be writeable.

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError(f"A {type(self).__name__} is immutable. Make a new one instead.")

    __delattr__ = __setattr__


class Var(Immutable):
    """A variable, and on its own the tensor (batch, *dims).

    An input is converted to `units`, cut to `levels`, transformed, scaled and clipped, in that
    order. An output is unscaled, transformed, clipped and put on its `levels`.

    Parameters
    ----------
    name : str
        Its name in the data, or in the result.
    dims : str or sequence of str, optional
        The core dims, in the model's order. Every other dim of the data is batch.
    mean, std : float, array or DataArray, default 0 and 1
        The model sees ``(x - mean) / std``, and 0 where `std` is 0. An output is
        ``y * std + mean``. Arrays lie over the core dims; DataArrays match them by name. With
        a halo they may be maps, which have its dims too.
    units : str, optional
        On an input, what the model expects: data in other units is converted. On an output, its
        label.
    attrs : dict, optional
        An output's attributes.
    dtype : dtype, optional
        The tensor's on an input, the result's on an output. By default, the model's.
    transform : callable, optional
        A torch function of a float64 tensor, (batch, *dims), that keeps its shape. It comes before
        an input's scaling, and after an output's.
    inverse : callable, optional
        What undoes an output's `transform`. Only training needs it.
    clip : (low, high), optional
        Bounds on what the model sees, after scaling, or on a result. Either may be None.
    levels : slice, optional
        The part of the one core dim that the model sees or gives, counted in the model's order.
        A result is 0 at the other levels. Profiles in `mean`, `std` and `training_range` cover
        only these.
    training_range : (low, high), optional
        Numbers or profiles that bound an input's training data, in `units` and before `transform`.
    permute_dims : sequence of int, optional
        The model's tensor is (batch, *dims, *halo dims) permuted by this.
    at : {"T", "U", "V", "F"}, default "T"
        Its point on a C-grid. U is east of the centre T, V north of it, and F north-east.
    spatial : bool, default True
        False for a variable with no halo axes, such as the day of the year.
    mask : str, optional
        With ``missing="fill"``, the one input whose NaN masks this output.

    Examples
    --------
    >>> Var("T", "lev", mean=250, std=20, units="K")
    Var('T', ('lev',), mean=250.0, std=20.0, units='K')
    >>> Var("q", "lev", transform=torch.sqrt, levels=slice(12, None))
    Var('q', ('lev',), transform=sqrt, levels=slice(12, None, None))
    """

    name: str
    dims: tuple[str, ...]
    mean: np.ndarray
    std: np.ndarray
    units: str | None
    dtype: np.dtype | None
    transform: _Function | None
    inverse: _Function | None
    clip: tuple[float | None, float | None] | None
    levels: slice | None
    training_range: tuple[np.ndarray, np.ndarray] | None
    permute_dims: tuple[int, ...] | None
    at: str
    spatial: bool
    mask: str | None
    _scaling_stated: bool
    by_name = False  # whether a Derived was given only its name
    # A dict cannot be made read-only and still be pickled, so these three give copies.
    attrs = property(lambda self: _protected(vars(self)["attrs"]))
    # The labels that came with a DataArray, by the role of its profile and then by dim.
    labels = property(lambda self: _protected(vars(self)["labels"]))
    # The dims that a map has after the core dims, by its role. A plain array's are the halo's.
    maps = property(lambda self: dict(vars(self)["maps"]))

    def __init__(
        self,
        name: str,
        dims: str | Iterable[str] = (),
        *,
        mean: Any = None,
        std: Any = None,
        units: str | None = None,
        attrs: Mapping[str, Any] | None = None,
        dtype: Any = None,
        transform: _Function | None = None,
        inverse: _Function | None = None,
        clip: _Pair | None = None,
        levels: slice | None = None,
        training_range: _Pair | None = None,
        permute_dims: Sequence[int] | None = None,
        at: str = "T",
        spatial: bool = True,
        mask: str | None = None,
    ) -> None:
        self._set(name=name, dims=(dims,) if isinstance(dims, str) else tuple(dims), labels={})
        if not all(isinstance(text, str) for text in (name, *self.dims)):
            raise TypeError(f"A Var takes names, as in Var('T', 'lev'), not {name!r}, {dims!r}.")
        if len(set(self.dims)) < len(self.dims):
            raise ValueError(f"{name!r} repeats a dim in {self.dims}.")
        self._set_scaling(mean, std)._set_range(training_range)
        for role, function in (("transform", transform), ("inverse", inverse)):
            if function is not None and not callable(function):
                raise TypeError(f"The {role} of {name!r} must be a function, such as torch.log.")
        if inverse is not None and transform is None:
            raise ValueError(f"{name!r} has an inverse, but no transform for it to undo.")
        self._set(
            units=units,
            attrs=dict(attrs or {}),
            dtype=None if dtype is None else numpy_dtype(dtype),
            transform=transform,
            inverse=inverse,
            clip=None if clip is None else self._clip(clip),
            levels=None if levels is None else self._levels(levels),
            permute_dims=None if permute_dims is None else permutation(permute_dims),
            at=one_of(at, tuple(POINTS), f"The point of {name!r}"),
            spatial=one_of(spatial, (True, False), "spatial"),
            mask=mask,
        )
        if not spatial and (at != "T" or self.maps):
            raise ValueError(f"{name!r} is not spatial, so it lies at no point, and takes no map.")

    @property
    def scaled(self) -> bool:
        return bool(self.maps or self.mean.any() or (self.std != 1).any())

    @property
    def has_scaling(self) -> bool:
        """Whether it was given a mean or a std, if only 0 or 1."""
        return self._scaling_stated or self.scaled

    @property
    def result_attrs(self) -> dict[str, Any]:
        """The attributes of an output's result."""
        return self.attrs | ({"units": self.units} if self.units else {})

    def profiles(self) -> dict[str, np.ndarray]:
        """Give the "mean" and "std", and the "low" and "high" of any training range.

        Where either of the first two is a map, they are given as 0 and 1.
        """
        scaling = (np.array(0.0), np.array(1.0)) if self.maps else (self.mean, self.std)
        return dict(zip(_ROLES, (*scaling, *(self.training_range or ())), strict=False))

    def describe(self, role: str) -> str:
        return f"the {_ROLES[role]} of {self.name!r}"

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Give the lengths that the model has of its core dims."""
        return tuple(len(range(sizes[dim])[self.levels or slice(None)]) for dim in self.dims)

    def size(self, sizes: Mapping[str, int]) -> int:
        return math.prod(self.shape(sizes))

    def walk(self) -> "Iterator[Var]":
        """Yield the variables that this one is derived from, and then itself."""
        yield self

    def with_scaling(self, mean: Any, std: Any) -> Self:
        return self.changed()._set_scaling(mean, std)

    def with_range(self, training_range: _Pair | None) -> Self:
        return self.changed()._set_range(training_range)

    def _set_scaling(self, mean: Any, std: Any) -> Self:
        self._set(_scaling_stated=mean is not None or std is not None, maps={})
        mean = self._read_profile(0 if mean is None else mean, "mean")
        return self._set(mean=mean, std=self._read_profile(1 if std is None else std, "std"))

    def _set_range(self, ends: _Pair | None) -> Self:
        self._set(labels={role: self.labels[role] for role in ("mean", "std")})
        if ends is None:
            return self._set(training_range=None)
        low, high = self._pair(ends, "training_range")
        low = self._read_profile(-np.inf if low is None else low, "low")
        high = self._read_profile(np.inf if high is None else high, "high")
        # Ends of other lengths, or labelled in other orders, cannot be compared without the data.
        alike = low.shape == high.shape and repr(self.labels["low"]) == repr(self.labels["high"])
        if (alike or not (low.ndim and high.ndim)) and (low > high).any():
            raise ValueError(f"The training_range of {self.name!r} has its low above its high.")
        return self._set(training_range=(low, high))

    def _read_profile(self, value: Any, role: str) -> np.ndarray:
        """Convert a number, profile or map to an array, and note its labels and a map's dims."""
        title = f"The {_ROLES[role]} of {self.name!r}"
        labels = {dim: np.array(index) for dim, index in getattr(value, "indexes", {}).items()}
        self._set(labels=self.labels | {role: labels})
        if hasattr(value, "data_vars"):
            raise TypeError(f"{title} is a Dataset. Pick its variable, or give it to a Concat.")
        scaling, extra = role in ("mean", "std"), None
        if hasattr(value, "dims"):
            extra = tuple(dim for dim in value.dims if dim not in self.dims)
            if extra and not (scaling and (len(extra) > 1 or horizontal_axis(extra[0]))):
                raise ValueError(self.not_core(role, extra))
            absent = [dim for dim in self.dims if dim not in value.dims]
            value = value.expand_dims(absent).transpose(*self.dims, ...).values
        array = as_floats(value)
        mapped = scaling and (extra or (array.size > 1 and array.ndim >= len(self.dims) + 2))
        if mapped:
            self._set(maps=self.maps | {role: extra or ()})
        # Only a map may have NaN, which marks land.
        if (scaling and np.isinf(array).any()) or (not mapped and np.isnan(array).any()):
            raise ValueError(f"{title} has NaN or infinity in it.")
        if array.size == 1 and not mapped:
            return array.reshape(())
        if array.ndim != len(self.dims) and not mapped:
            raise ValueError(
                f"{title} has shape {array.shape}, but the core dims are {self.dims}. Give a "
                "number, or an array with one axis for each of them."
            )
        return array

    def not_core(self, role: str, dims: Sequence[str]) -> str:
        """Word the error for a profile that lies along other dims than the core dims."""
        return (
            f"The {_ROLES[role]} of {self.name!r} has dims {list(dims)} that are not among its "
            f"core dims {self.dims}. Only a mean or std may have more, as a map over a halo's "
            "dims. Scaling that varies over the batch belongs in the data."
        )

    def _pair(self, ends: Any, role: str) -> _Pair:
        if not isinstance(ends, tuple | list | np.ndarray) or len(ends) != 2:
            raise TypeError(f"The {role} of {self.name!r} must be a pair, (low, high).")
        return ends[0], ends[1]

    def _clip(self, ends: _Pair) -> tuple[float | None, float | None]:
        if any(np.size(each) != 1 for each in self._pair(ends, "clip")):
            raise TypeError(f"The clip of {self.name!r} takes numbers. Use transform for profiles.")
        low, high = (None if each is None else as_floats(each).item() for each in ends)
        if not (-math.inf if low is None else low) <= (math.inf if high is None else high):
            raise ValueError(f"The clip of {self.name!r} must be (low, high), not {ends}.")
        return low, high

    def _levels(self, levels: slice) -> slice:
        if len(self.dims) != 1:
            raise ValueError(f"levels needs one core dim, and {self.name!r} has {self.dims}.")
        parts = (levels.start, levels.stop, levels.step) if isinstance(levels, slice) else (levels,)
        if len(parts) < 3 or not all(isinstance(x, int | np.integer | None) for x in parts):
            raise TypeError(
                f"The levels of {self.name!r} must be a slice of positions, such as "
                f"slice(12, None), not {levels!r}."
            )
        if levels.step is not None and levels.step < 1:
            raise ValueError(
                f"The levels of {self.name!r} must have a step of 1 or more. For a model that "
                "runs the other way, give its labels in coords."
            )
        return slice(*(None if each is None else int(each) for each in parts))

    def settings(self) -> dict[str, str]:
        """Spell the keyword arguments that differ from their defaults."""
        found: dict[str, str] = {}
        for role, value, neutral in (("mean", self.mean, 0), ("std", self.std, 1)):
            found |= {role: _brief(value)} if (value != neutral).any() else {}
        found |= {"units": repr(self.units)} if self.units else {}
        found |= {"dtype": f"'{self.dtype}'"} if self.dtype else {}
        for role in ("transform", "inverse", "clip", "levels", "permute_dims", "mask"):
            if (value := getattr(self, role)) is not None:
                found[role] = name_of(value) if callable(value) else repr(value)
        found |= {"at": repr(self.at)} if self.at != "T" else {}
        found |= {} if self.spatial else {"spatial": "False"}
        if self.training_range:
            found["training_range"] = "({}, {})".format(*map(_brief, self.training_range))
        return found

    def __repr__(self) -> str:
        parts = [repr(self.name), *([repr(self.dims)] if self.dims else [])]
        parts += [f"{key}={value}" for key, value in self.settings().items()]
        return f"{type(self).__name__}({', '.join(parts)})"


class Derived(Var):
    """An input or an output that is worked out from others, in a call and in Fortran alike.

    Among the outputs it takes no tensor from the model. One that has an output's name replaces that
    output, in the result and for each Derived after it.

    Parameters
    ----------
    name : str
        A name for it. The data need not have it.
    function : callable
        A torch function. It takes a float64 tensor for each of `of`, (batch, *core dims), and
        gives one that is (batch, *dims). It must treat each sample on its own.
    of : Var, Derived or str, or a sequence of them
        Each comes in its `units` and on its `levels`, with no transform, scaling or clip. For an
        output, a bare name stands for an output as the result has it, or else for an input.
    dims : str or sequence of str, optional
        The result's core dims.
    **keywords
        Those of `Var`. With `levels`, the function gives the whole dim, unless one of `of` has
        `levels` along it too. An output takes no scaling, `transform` or `permute_dims`.

    Examples
    --------
    >>> Derived("speed", torch.hypot, of=[Var("u", "lev"), Var("v", "lev")], dims="lev")
    Derived('speed', hypot, of=['u', 'v'], dims=('lev',))
    >>> outputs = [Var("dq", "lev"), Derived("rain", lambda dq: -dq.sum(1), of="dq")]
    """

    function: _Function
    of: tuple[Var, ...]

    def __init__(
        self,
        name: str,
        function: _Function,
        of: Var | str | Iterable[Var | str],
        dims: str | Iterable[str] = (),
        **keywords: Any,
    ) -> None:
        super().__init__(name, dims, **keywords)
        given = [of] if isinstance(of, Var | str) else list(of) if isinstance(of, Iterable) else []
        if not (callable(function) and given and all(isinstance(x, Var | str) for x in given)):
            raise TypeError(
                f"Write Derived({name!r}, function, of=[...]), with a Var or a name for each of "
                "the function's arguments."
            )
        arguments = (Var(x).changed(by_name=True) if isinstance(x, str) else x for x in given)
        self._set(function=function, of=tuple(arguments))

    @property
    def narrowed(self) -> bool:
        """Whether the function itself gives only the chosen levels."""
        return bool(self.levels) and any(x.levels and x.dims == self.dims for x in self.of)

    def walk(self) -> Iterator[Var]:
        for each in self.of:
            yield from each.walk()
        yield self

    def settings(self) -> dict[str, str]:
        own = {"function": name_of(self.function), "of": repr([each.name for each in self.of])}
        return own | super().settings()

    def __repr__(self) -> str:
        (_, function), of, *rest = self.settings().items()
        named = [of, *([("dims", repr(self.dims))] if self.dims else []), *rest]
        return f"Derived({', '.join([repr(self.name), function, *map('='.join, named)])})"


class OutputArgument(Var):
    """An output, as an argument of a derived one. Outputs have a `number` in the order made."""

    number: int
    by_name = True


class Noise(Var):
    """An input of random numbers, which are drawn afresh for each sample and cell.

    They follow a call's `seed`. The data need not have it.

    Parameters
    ----------
    name : str
        A name for it.
    dims : str or sequence of str, optional
        Its core dims. One that no other input has needs its length in `sizes`.
    distribution : {"normal", "uniform"}
        Standard normal, or uniform in [0, 1).

    See Also
    --------
    Parameterization.__call__ : For `seed` and `members`.

    Examples
    --------
    >>> Noise("z", "latent")
    Noise('z', ('latent',), distribution='normal')
    """

    distribution: str

    def __init__(
        self, name: str, dims: str | Iterable[str] = (), distribution: str = "normal"
    ) -> None:
        super().__init__(name, dims, mean=0)
        self._set(distribution=one_of(distribution, ("normal", "uniform"), "distribution"))

    def settings(self) -> dict[str, str]:
        return {"distribution": repr(self.distribution)} | super().settings()


def as_floats(value: Any) -> np.ndarray:
    value = value.detach().cpu().numpy() if hasattr(value, "detach") else value
    return np.ma.filled(np.ma.array(value, dtype=np.float64, copy=True), np.nan)


def permutation(axes: Sequence[int]) -> tuple[int, ...]:
    given = tuple(map(operator.index, axes))
    positive = tuple(axis + len(given) if axis < 0 else axis for axis in given)
    if sorted(positive) != list(range(len(given))):
        raise ValueError(f"permute_dims {given} must have each of 0 to {len(given) - 1} once.")
    return positive


def _protected(value: Any) -> Any:
    """Copy any dicts, lists and tuples, and replace the arrays in them by read-only ones."""
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.copy(order="K")
        value.flags.writeable = False
    if type(value) is dict:
        return {key: _protected(item) for key, item in value.items()}
    return type(value)(map(_protected, value)) if type(value) in (list, tuple) else value


def _brief(profile: np.ndarray) -> str:
    return f"<{profile.size} values>" if profile.ndim else str(profile)
