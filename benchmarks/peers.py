"""What an expert would write without ftorch_dask.

All keep the model loaded in each process, use one thread a task, and scale in place. `size` is the
rows in a batch or the side of a tile; None is a whole chunk at once.
"""

import functools
import itertools
import os
import threading
from pathlib import Path

import dask.array as da
import numpy as np
import torch
import xarray as xr
from dask.system import CPU_COUNT
from workloads import HALO, WORKLOADS, dims

_LOADING = threading.Lock()


def _onnx(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(f"{path}.onnx", options)
    return lambda *xs: session.run(None, {f"x{i}": x for i, x in enumerate(xs)})[0]


def _for_each_thread(make):
    """Cache what threads cannot share without waiting for each other."""
    made = functools.cache(lambda thread, *args: make(*args))
    return lambda *args: made(threading.get_ident(), *args)


def _openvino(path):
    """Compile for each shape, which is faster than for any, and in float32 and not bfloat16."""
    import openvino

    @_for_each_thread
    def request(*shapes):
        model = openvino.Core().read_model(f"{path}.onnx")
        model.reshape({f"x{i}": list(shape) for i, shape in enumerate(shapes)})
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        options["ENABLE_CPU_PINNING"] = False  # or every thread would take the first core
        return openvino.Core().compile_model(model, "CPU", options).create_infer_request()

    return lambda *xs: request(*(x.shape for x in xs)).infer(xs, True, True)[0]


def _on_arrays(function):
    def forward(*xs):
        with torch.no_grad(), torch.jit.optimized_execution(False):
            return function(*map(torch.from_numpy, xs)).numpy()

    return forward


def _inductor(path):
    import torch._inductor

    def load():
        with _LOADING:
            return torch._inductor.aoti_load_package(f"{path}.pt2")

    model = _for_each_thread(load)
    return _on_arrays(lambda *xs: model()(*xs))


def _jacobian(path, mode):
    """Differentiate the live module, since torch.func takes no TorchScript."""
    net = WORKLOADS[Path(path).name].network().requires_grad_(False)
    jacobian, turn = _on_arrays(torch.func.vmap(getattr(torch.func, mode)(net))), threading.Lock()

    def on_every_core(x):
        """Let one task at a time have every core, since forward mode is not thread-safe."""
        with turn:
            torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", CPU_COUNT)))
            return jacobian(x)

    return on_every_core if mode == "jacfwd" else jacobian


@functools.cache
def _load(path, engine):
    if engine in ("jacrev", "jacfwd"):
        return _jacobian(path, engine)
    if load := {"onnx": _onnx, "openvino": _openvino, "inductor": _inductor}.get(engine):
        return load(path)
    return torch.inference_mode()(_on_arrays(torch.jit.load(f"{path}.pt")))


def _model(path, engine):
    if torch.get_num_threads() != 1:
        torch.set_num_threads(1)
    with _LOADING:
        return _load(path, engine)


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


def _columns(*arrays, name, path, size, engine):
    work, forward = WORKLOADS[name], _model(path, engine)
    pairs = list(zip(work.levels.items(), arrays, strict=True))
    columns = {var: x.reshape(-1, max(n, 1)) for (var, n), x in pairs}
    lead = arrays[0].shape[:-1]
    scales = [work.scales(tensor) for tensor in work.inputs]
    mean, std = work.scales(work.outputs)
    if work.jacobian:
        std = std[:, None] / scales[0][1]
    out = np.empty((np.prod(lead), *std.shape), work.dtype) if size else None
    for rows, batch in _batches(columns, size, engine == "xbatcher"):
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
            if not work.jacobian:
                y += mean
        elif size:
            out[rows] = y
    out = (out if size else y).reshape(*lead, *std.shape)
    if work.jacobian:
        return out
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


def _padded_field(x, path, size=None, engine=None):
    work, forward = WORKLOADS["cnn"], _model(path, engine)
    centre, spread = (each[:, None, None] for each in work.scales(work.inputs[0]))
    mean, std = (each[:, None, None] for each in work.scales(work.outputs))
    out = np.empty((len(x), 4, *(n - 2 * HALO for n in x.shape[2:])), "float32")
    for cells, tile in _tiles((x - centre) / spread, size, engine == "xbatcher"):
        np.multiply(forward(np.ascontiguousarray(tile)), std, out=out[cells])
    out += mean
    return out


def _field(u, v, name, path, size, engine):
    x = np.pad(np.stack([u, v], axis=1), [(0, 0), (0, 0), (HALO, HALO), (0, 0)], "edge")
    x = np.pad(x, [(0, 0), (0, 0), (0, 0), (HALO, HALO)], "wrap")
    return tuple(_padded_field(x, path, size, engine).swapaxes(0, 1))


def apply_ufunc(work, data, path, size=None, function=None, **options):
    """Apply the CPU's recipe, or another `function` of the same kind."""

    def core(tensor):
        return [list(work.grid) if work.horizontal else dims(n) for n in tensor.values()]

    made, sizes = core(work.outputs), {dims(n)[0]: n for n in work.outputs.values() if n}
    if work.jacobian:  # as one matrix, which is the quickest way
        made, sizes = [["row", "column"]], {"row": work.widths[-1], "column": work.widths[0]}
    results = xr.apply_ufunc(
        function or (_field if work.horizontal else _columns),
        *(data[name] for name in work.levels),
        kwargs={"name": work.name, "path": path, "size": size, **options},
        input_core_dims=core(work.levels),
        output_core_dims=made,
        dask="parallelized",
        output_dtypes=[work.dtype] * len(made),
        dask_gufunc_kwargs={"output_sizes": sizes},
    )
    results = results if isinstance(results, tuple) else [results]
    return xr.Dataset(dict(zip(work.outputs, results, strict=False)))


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
