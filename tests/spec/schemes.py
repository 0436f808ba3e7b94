"""One scheme for each thing that a spec can say, with the same written out in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import xarray as xr
from support import mlp
from torch import nn

from ftorch_dask import Concat, Const, Derived, Parameterization, Stack, Var

LEVELS = [1000.0, 850, 600, 400, 200]  # in the models' order
RATE = np.array([100.0, 200, 400, 900, 3000])
MEAN = np.array([280.0, 270, 260, 250, 240])


def columns(n=12):
    """T, q and ps as (sample, lev), in the models' order and units."""
    random = np.random.default_rng(0)
    T, q = MEAN + 5 * random.normal(size=(n, 5)), random.uniform(1e-4, 2e-3, (n, 5))
    return {"T": T, "q": q, "ps": 1e5 + 1e3 * random.normal(size=n)}


def dataset(values):
    """The same, upside down, in other units and over (time, lev, x)."""

    def profile(x, units):
        return ("time", "lev", "x"), x.reshape(2, -1, 5).swapaxes(1, 2)[:, ::-1], {"units": units}

    variables = {
        "T": profile(values["T"] - 273.15, "degC"),
        "q": profile(values["q"] * 1e3, "g/kg"),
    }
    variables["ps"] = ("time", "x"), values["ps"].reshape(2, -1) / 100, {"units": "hPa"}
    return xr.Dataset(variables, {"lev": LEVELS[::-1]})


def as_columns(x):
    """Undo `dataset`, for a result."""
    x = x.sel({dim: LEVELS for dim in x.dims if dim in ("lev", "lev_in")})
    return x.transpose("time", "x", ...).values.reshape(
        -1, *x.transpose("time", "x", ...).shape[2:]
    )


def T(**more):
    return Var("T", "lev", **{"units": "K", "mean": 260, "std": 20} | more)


def q(**more):
    return Var("q", "lev", **{"units": "kg/kg"} | more)


def ps(**more):
    return Var("ps", **{"units": "Pa", "mean": 1e5, "std": 1e3} | more)


def y(**more):
    return Var("y", "lev", units="K s-1", **more)


def humidity(T, q, ps):
    return q * ps[:, None] / (0.622 * 611 * torch.exp(17.67 * (T - 273.15) / (T - 29.65)))


class Stepped(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(5, 8, 5, activation=nn.Tanh)

    def forward(self, x, dt: float, twice: bool, mode: str, mixing):
        out = self.net(x) @ mixing * dt
        return out * 2 if twice and mode == "up" else out


class Unannotated(Stepped):
    def forward(self, xs, dt):
        return (self.net(xs[0]) + xs[1] * xs[2]) * dt


class Listed(Stepped):
    def forward(self, xs: list[torch.Tensor], z):
        return self.net(xs[0]) * xs[1] + z[:, None]


class LevelsFirst(Stepped):
    def forward(self, x):
        return self.net(x.t()).t()


class Flattened(nn.Module):
    def __init__(self, taken):
        super().__init__()
        self.net = mlp(taken, 8, 5, activation=nn.Tanh)

    def forward(self, x):
        return self.net(x.flatten(1))


@dataclass
class Scheme:
    """`packed` gives the model's arguments from T, q and ps, and `result` y from the model's."""

    model: nn.Module
    inputs: object
    packed: Callable
    output: object = field(default_factory=y)
    result: Callable = lambda out: out

    def param(self, **more):
        return Parameterization(
            self.model, self.inputs, self.output, coords={"lev": LEVELS}, **more
        )

    def arguments(self, values):
        def tensor(x):
            if isinstance(x, list):
                return list(map(tensor, x))
            return torch.tensor(x) if isinstance(x, np.ndarray) else x

        return [tensor(x) for x in self.packed(**values)]

    def expected(self, values):
        with torch.no_grad():
            return self.result(self.model(*self.arguments(values)).numpy())


def t(T):
    return (T - 260) / 20


def p(ps):
    return (ps - 1e5) / 1e3


def join(*parts):
    return [np.column_stack(parts)]


def net(taken, made=5):
    return mlp(taken, 8, made, activation=nn.Tanh)


def schemes():
    rate, mixing = torch.tensor(RATE), np.random.default_rng(1).normal(size=(5, 5))
    flat = np.r_[MEAN, np.full(3, 1e-3), 1e5], np.r_[np.arange(5.0, 10), 1e-3, 2e-3, 3e-3, 900]
    named = xr.Dataset({"T": ("lev", MEAN[::-1]), "ps": 1e5, "other": 1}, {"lev": LEVELS[::-1]})
    bare = {"mean": None, "std": None}
    found = {
        "transform": Scheme(
            net(11),
            Concat(
                T(),
                q(transform=torch.log, mean=-7, std=2),
                ps(transform=torch.sqrt, mean=316, std=2),
            ),
            lambda T, q, ps: join(t(T), (np.log(q) + 7) / 2, (np.sqrt(ps) - 316) / 2),
        ),
        "transform with a profile": Scheme(
            net(3),
            q(transform=lambda x: 1 - torch.exp(-rate[2:] * x), levels=slice(2, None)),
            lambda T, q, ps: [1 - np.exp(-RATE * q)[:, 2:]],
        ),
        "output transform": Scheme(
            net(5),
            T(),
            lambda T, q, ps: [t(T)],
            y(mean=-20, std=2, transform=torch.exp, inverse=torch.log),
            lambda out: np.exp(2 * out - 20),
        ),
        "clip": Scheme(
            net(6),
            Concat(T(clip=(-0.5, 0.7)), ps(clip=(None, 0))),
            lambda T, q, ps: join(t(T).clip(-0.5, 0.7), p(ps).clip(None, 0)),
            y(std=1e-5, clip=(0, None)),
            lambda out: (1e-5 * out).clip(0),
        ),
        "levels": Scheme(
            net(5, 2),
            Concat(T(levels=slice(3), mean=MEAN[:3]), q(levels=slice(-4, None, 2), std=1e-3)),
            lambda T, q, ps: join((T - MEAN)[:, :3] / 20, q[:, 1::2] * 1e3),
            y(levels=slice(1, 3), mean=[1, 2]),
            lambda out: np.pad(out + np.array([1, 2]), [(0, 0), (1, 2)]),
        ),
        "derived": Scheme(
            net(10),
            Concat(T(), Derived("rh", humidity, [T(), q(), ps()], "lev", mean=0.5, clip=(None, 1))),
            lambda T, q, ps: join(
                t(T),
                (
                    q * ps[:, None] / (0.622 * 611 * np.exp(17.67 * (T - 273.15) / (T - 29.65)))
                    - 0.5
                ).clip(None, 1),
            ),
        ),
        "derived in turn, on a new dim and on levels": Scheme(
            net(4),
            Concat(
                Derived(
                    "lapse", lambda T: T[:, 1:] - T[:, :-1], T(), "face", std=10, levels=slice(1, 3)
                ),
                Derived("water", lambda q: q.sum(1), q(levels=slice(2)), transform=torch.log),
                Derived("phase", torch.cos, Derived("angle", lambda ps: ps.mul_(1e-3), ps())),
            ),
            lambda T, q, ps: join(
                np.diff(T)[:, 1:3] / 10, np.log(q[:, :2].sum(1)), np.cos(ps / 1e3)
            ),
        ),
        "constants": Scheme(
            Stepped(),
            [T(), Const(1800), Const(True), Const("up"), Const(mixing)],
            lambda T, q, ps: [t(T), 1800, True, "up", mixing],
        ),
        "a list": Scheme(
            Listed(),
            {"xs": [T(), q(std=1e-3)], "z": ps()},
            lambda T, q, ps: [[t(T), q * 1e3], p(ps)],
        ),
        "a list and a constant, unannotated": Scheme(
            Unannotated(),
            [[T(), q(std=1e-3), Const(RATE / 1e3)], Const(0.5)],
            lambda T, q, ps: [[t(T), q * 1e3, RATE / 1e3], 0.5],
        ),
        "permute_dims": Scheme(
            LevelsFirst(),
            T(permute_dims=(1, 0)),
            lambda T, q, ps: [t(T).T],
            y(permute_dims=(1, 0)),
            np.transpose,
        ),
        "flat scaling": Scheme(
            net(9),
            Concat(T(**bare), q(levels=slice(3)), ps(**bare), mean=flat[0], std=flat[1]),
            lambda T, q, ps: [(np.column_stack([T, q[:, :3], ps]) - flat[0]) / flat[1]],
            Concat(y(), std=RATE),
            lambda out: out * RATE,
        ),
        "scaling by name, in a Stack": Scheme(
            Flattened(10),
            Stack(T(**bare), ps(**bare), mean=named, std=[20, 1e3]),
            lambda T, q, ps: [np.stack([(T - MEAN) / 20, p(ps)[:, None] + 0 * T], 1)],
        ),
    }
    for scheme in found.values():
        scheme.model.double().eval()
    return found
