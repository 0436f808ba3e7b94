"""Small models and data that many tests share."""

import itertools
import warnings
from contextlib import contextmanager
from multiprocessing import forkserver

import dask
import numpy as np
import torch
import xarray as xr
from distributed import LocalCluster
from hypothesis import settings, strategies as st
from torch import nn

import ftorch_dask as fd

# For a property whose examples each take a few tenths of a second.
FEWER = settings(max_examples=settings.default.max_examples // 4)


def mlp(*widths, activation=nn.ReLU, seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[x for layer in layers for x in (layer, activation())][:-1]).eval()


def field(dtype="float32", seed=0, **sizes):
    """Random values over the given dims, in their order."""
    values = np.random.default_rng(seed).normal(size=tuple(sizes.values()))
    return xr.DataArray(values.astype(dtype), dims=list(sizes))


def plain(module, *arrays):
    """What torch gives for whole NumPy arrays."""
    with torch.no_grad():
        return module(*(torch.tensor(np.array(array)) for array in arrays)).numpy()


def by_column(module, data, dim="lev"):
    """`module` along one dim of a DataArray."""
    dims = {"input_core_dims": [[dim]], "output_core_dims": [[dim]], "exclude_dims": {dim}}
    return xr.apply_ufunc(lambda x: plain(module, x), data.compute(), **dims).transpose(*data.dims)


def quiet(function, *args, **kwargs):
    """Call something in torch.jit without its deprecation warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **kwargs)


def script(module):
    return quiet(torch.jit._script.script, module)


def trace(module, *examples):
    return quiet(torch.jit._trace.trace, module, examples, check_trace=False)


def jit_save(module, file, extra_files=None):
    quiet(torch.jit._serialization.save, module, file, extra_files)


def jit_load(file, **options):
    return quiet(torch.jit._serialization.load, file, **options)


def path():
    """How the latest chunk in this process ran."""
    return fd.worker_table().path.item()


def export(module, *examples, **keywords):
    batch = {0: torch.export.Dim.DYNAMIC}
    shapes = [batch] * (len(examples) + len(keywords))
    return quiet(torch.export.export, module, examples, keywords, dynamic_shapes=tuple(shapes))


FORMS = {"module": lambda net, x: net, "traced": trace, "exported": export}


class Layers(nn.Module):
    """Has dropout only inside an attention layer, or else inside a recurrent one."""

    def __init__(self, attention):
        super().__init__()
        self.attention = attention
        self.lstm = nn.LSTM(2, 2, 2, batch_first=True, dropout=0.5)
        self.encoder = nn.TransformerEncoderLayer(2, 1, 8, 0.5, batch_first=True)

    def forward(self, x):
        x = x.reshape(-1, 2, 2)
        return (self.encoder(x) if self.attention else self.lstm(x)[0]).flatten(1)


def run(model, x, halo=None, **options):
    """Apply a model of one tensor, and give its result as (sample, feature, ...)."""
    param = fd.Parameterization(model, fd.Var("in", "lev"), fd.Var("out", "k"), halo=halo)
    return param(x, **options).out.transpose("n", "k", ...).values


def spoiled(**sizes):
    x = field(**sizes)
    x.values.flat[[1, 50, 99]] = np.nan, np.inf, -np.inf
    return x


class Lambda(nn.Module):
    """A function of a tensor and some layers, as a module that TorchScript cannot compile."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        self.eval()

    def forward(self, *xs):
        return self.function(*xs, *self.layers)


@st.composite
def chunkings(draw, sizes, empty=False):
    """Uneven chunks for each dim."""
    chunks = {}
    for dim, n in sizes.items():
        cuts = draw(st.lists(st.integers(0, n), max_size=3))
        edges = sorted([0, *cuts, n]) if empty else sorted({0, *cuts, n})
        chunks[dim] = tuple(np.diff(edges).tolist())
    return chunks


@contextmanager
def forked_cluster(workers, **options):
    """Worker processes that start, and restart, without importing torch each time."""
    forkserver.set_forkserver_preload(
        ["ftorch_dask._engine.worker", "hypothesis", "pytest", "xarray"]
    )
    forkserver.ensure_running()
    options |= {"n_workers": workers, "threads_per_worker": 1, "dashboard_address": None}
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}),
        LocalCluster(**options) as cluster,
    ):
        yield cluster
