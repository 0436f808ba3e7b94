"""What would be written for a GPU without ftorch_dask: the usual recipe, and an expert's loop.

Both keep the model loaded, and run in true float32 as we do. "cpu" as the device is a dry run.
"""

import functools
import itertools
import threading

import numpy as np
import torch
from workloads import HALO, WORKLOADS

_LOADING, _THREAD = threading.Lock(), threading.local()


@functools.cache
def _load(name, path, device):
    torch.backends.cudnn.allow_tf32 = False
    work = WORKLOADS[name]
    ends = (None, None) if work.horizontal else ()
    scales = [
        [torch.tensor(x, device=device)[:, *ends] for x in work.scales(tensor)]
        for tensor in (*work.inputs, work.outputs)
    ]
    module = torch.jit.load(path, map_location=device)

    def forward(variables):
        """Take each variable as (rows, features, ...) on the device, and give one such tensor."""
        tensors = [torch.cat([variables[var] for var in tensor], 1) for tensor in work.inputs]
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            if work.scaled_inside:
                return module(*tensors)
            y = module(*((x - mean) / std for x, (mean, std) in zip(tensors, scales, strict=False)))
            return y * scales[-1][1] + scales[-1][0]

    return forward


def _model(*key):
    with _LOADING:
        return _load(*key)


def _padded(x):
    x = torch.nn.functional.pad(x, (0, 0, HALO, HALO), "replicate")
    return torch.nn.functional.pad(x, (HALO, HALO, 0, 0), "circular")


def _as_rows(work, arrays):
    pairs = zip(work.levels.items(), arrays, strict=True)
    if work.horizontal:
        return {var: x[:, None] for (var, _), x in pairs}
    return {var: x.reshape(-1, max(n, 1)) for (var, n), x in pairs}


def _as_results(work, out, like):
    if work.horizontal:
        return tuple(out.swapaxes(0, 1))
    out, spans = out.reshape(*like.shape[:-1], -1), work.spans(work.outputs).items()
    results = [out[..., s] if work.outputs[var] else out[..., s.start] for var, s in spans]
    return tuple(results) if len(results) > 1 else results[0]


def recipe(*arrays, name, path, size, device):
    """A whole chunk with .cuda(), and back with .cpu()."""
    work = WORKLOADS[name]
    given = {k: torch.from_numpy(x).to(device) for k, x in _as_rows(work, arrays).items()}
    given = {k: _padded(x) for k, x in given.items()} if work.horizontal else given
    return _as_results(work, _model(name, path, device)(given).cpu().numpy(), arrays[0])


class _Lane:
    def __init__(self, device):
        self.stream, self.pin, self.buffers, self.pending = (
            torch.Stream(device),
            device != "cpu",
            {},
            None,
        )

    def buffer(self, key, shape, dtype):
        if (key := (key, shape, dtype)) not in self.buffers:
            self.buffers[key] = torch.empty(shape, dtype=dtype, pin_memory=self.pin)
        return self.buffers[key]

    def finish(self):
        if self.pending:
            self.stream.synchronize()
            (target, pinned), self.pending = self.pending, None
            target[...] = pinned.numpy()


def streams(*arrays, name, path, size, device):
    """Two streams a thread, with pinned buffers that lie as the data does. A field is one batch."""
    work, forward = WORKLOADS[name], _model(name, path, device)
    lanes = vars(_THREAD).get("lanes") or vars(_THREAD).setdefault(
        "lanes", [_Lane(device), _Lane(device)]
    )
    # The data has its levels outermost, so the GPU does the transposing.
    rows = {k: x.swapaxes(0, 1) for k, x in _as_rows(work, arrays).items()}
    first, dtype = next(iter(rows.values())), getattr(torch, work.dtype)
    out = np.empty((len(work.scales(work.outputs)[0]), *first.shape[1:]), work.dtype)
    for start, lane in zip(range(0, first.shape[1], size), itertools.cycle(lanes)):
        lane.finish()
        given, batch = {}, np.s_[:, start : start + size]
        with lane.stream:
            for var, x in rows.items():
                pinned = lane.buffer(var, x[batch].shape, dtype)
                pinned.numpy()[...] = x[batch]
                moved = pinned.to(device, non_blocking=True).transpose(0, 1)
                given[var] = _padded(moved) if work.horizontal else moved
            y = forward(given).transpose(0, 1).contiguous()
            lane.pending = (
                out[batch],
                lane.buffer(None, tuple(y.shape), dtype).copy_(y, non_blocking=True),
            )
    for lane in lanes:
        lane.finish()
    return _as_results(work, out.swapaxes(0, 1), arrays[0])
