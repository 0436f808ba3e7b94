"""What an expert would write without ftorch_dask.

All keep the model loaded in each process, use one thread a task, and scale in place. `size` is the
rows in a batch or the side of a tile; None is a whole chunk at once.
"""

import functools
import itertools
import threading

import dask.array as da
import numpy as np
import torch
import xarray as xr
from workloads import HALO, WORKLOADS, dims

_LOADING = threading.Lock()


@functools.cache
def _load(path):
    if path.endswith(".onnx"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        return lambda *xs: session.run(None, {f"x{i}": x for i, x in enumerate(xs)})[0]
    module = torch.jit.load(path)

    def forward(*xs):
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            return module(*map(torch.from_numpy, xs)).numpy()

    return forward


def _model(path):
    if torch.get_num_threads() != 1:
        torch.set_num_threads(1)
    with _LOADING:
        return _load(path)


def _batches(columns, size, xbatcher):
    count = len(next(iter(columns.values())))
    size = min(size or count, count)
    if not xbatcher:
        for start in range(0, count, size):
            yield (
                slice(start, start + size),
                {k: x[start : start + size] for k, x in columns.items()},
            )
        return
    from xbatcher import BatchGenerator

    data = xr.Dataset({name: (("sample", f"n{x.shape[1]}"), x) for name, x in columns.items()})
    for i, batch in enumerate(BatchGenerator(data, {**data.sizes, "sample": size})):
        yield slice(i * size, (i + 1) * size), {name: batch[name].values for name in columns}
    if left := count % size:  # which xbatcher drops
        yield slice(-left, None), {name: x[-left:] for name, x in columns.items()}


def _columns(*arrays, name, path, size, xbatcher):
    work, forward = WORKLOADS[name], _model(path)
    pairs = list(zip(work.levels.items(), arrays, strict=True))
    columns = {var: x.reshape(-1, max(n, 1)) for (var, n), x in pairs}
    lead = arrays[0].shape[:-1]
    scales = [work.scales(tensor) for tensor in work.inputs]
    mean, std = work.scales(work.outputs)
    out = np.empty((np.prod(lead), len(mean)), work.dtype) if size else None
    for rows, batch in _batches(columns, size, xbatcher):
        tensors = []
        for tensor, (centre, spread) in zip(work.inputs, scales, strict=True):
            x = np.concatenate([batch[var] for var in tensor], axis=1)
            if not work.scaled_inside:
                x -= centre
                x /= spread
            tensors.append(np.ascontiguousarray(x))
        y = forward(*tensors)
        if not work.scaled_inside:
            y = np.multiply(y, std, out=out[rows] if size else y)
            y += mean
        elif size:
            out[rows] = y
    out = (out if size else y).reshape(*lead, -1)
    results = [
        out[..., s] if work.outputs[var] else out[..., s.start]
        for var, s in work.spans(work.outputs).items()
    ]
    return tuple(results) if len(results) > 1 else results[0]


def _tiles(x, size, xbatcher):
    height, width = (n - 2 * HALO for n in x.shape[2:])
    tall, wide = min(size or height, height), min(size or width, width)
    corners = list(itertools.product(range(0, height, tall), range(0, width, wide)))
    if xbatcher:
        from xbatcher import BatchGenerator

        data = xr.DataArray(x, dims=("t", "c", "y", "x"), name="x_")
        window = {**data.sizes, "y": tall + 2 * HALO, "x": wide + 2 * HALO}
        tiles = (b.values for b in BatchGenerator(data, window, {"y": 2 * HALO, "x": 2 * HALO}))
    else:
        tiles = (x[..., j : j + tall + 2 * HALO, i : i + wide + 2 * HALO] for j, i in corners)
    return zip([np.s_[..., j : j + tall, i : i + wide] for j, i in corners], tiles, strict=True)


def _padded_field(x, path, size=None, xbatcher=False):
    work, forward = WORKLOADS["cnn"], _model(path)
    centre, spread = (each[:, None, None] for each in work.scales(work.inputs[0]))
    mean, std = (each[:, None, None] for each in work.scales(work.outputs))
    out = np.empty((len(x), 4, *(n - 2 * HALO for n in x.shape[2:])), "float32")
    for cells, tile in _tiles((x - centre) / spread, size, xbatcher):
        np.multiply(forward(np.ascontiguousarray(tile)), std, out=out[cells])
    out += mean
    return out


def _field(u, v, name, path, size, xbatcher):
    x = np.pad(np.stack([u, v], axis=1), [(0, 0), (0, 0), (HALO, HALO), (0, 0)], "edge")
    x = np.pad(x, [(0, 0), (0, 0), (0, 0), (HALO, HALO)], "wrap")
    return tuple(_padded_field(x, path, size, xbatcher).swapaxes(0, 1))


def apply_ufunc(work, data, path, size=None, function=None, **options):
    """Apply the CPU's recipe, or another `function` of the same kind."""

    def core(tensor):
        return [list(work.grid) if work.horizontal else dims(n) for n in tensor.values()]

    results = xr.apply_ufunc(
        function or (_field if work.horizontal else _columns),
        *(data[name] for name in work.levels),
        kwargs={"name": work.name, "path": path, "size": size, **options},
        input_core_dims=core(work.levels),
        output_core_dims=core(work.outputs),
        dask="parallelized",
        output_dtypes=[work.dtype] * len(work.outputs),
        dask_gufunc_kwargs={"output_sizes": {dims(n)[0]: n for n in work.outputs.values() if n}},
    )
    results = results if isinstance(results, tuple) else [results]
    return xr.Dataset(dict(zip(work.outputs, results, strict=True)))


def map_overlap(work, data, path):
    """Each field in four chunks, with halos exchanged by Dask."""
    x = da.stack([data.u.data, data.v.data], axis=1)
    x = x.rechunk((1, 2, x.shape[2] // 2, x.shape[3] // 2))
    halos = da.overlap.overlap(
        x, {2: HALO, 3: HALO}, {0: "none", 1: "none", 2: "nearest", 3: "periodic"}
    )
    y = halos.map_blocks(
        _padded_field, path, chunks=(x.chunks[0], (4,), *x.chunks[2:]), meta=x._meta
    )
    return xr.Dataset({name: (data.u.dims, y[:, i]) for i, name in enumerate(work.outputs)})
