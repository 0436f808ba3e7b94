"""What the command's tests share."""

from pathlib import Path

import xarray as xr
from support import mlp

import ftorch_dask as fd

INPUTS = fd.Concat(fd.Var("T", "lev", mean=250, std=10, units="K"), "ps")
OUTPUTS = fd.Concat(fd.Var("heating", "lev", std=1e-5, units="K s-1"), "rain")
PARAM = fd.Parameterization(mlp(4, 8, 4), INPUTS, OUTPUTS)
CHUNKED = "apply m.pt in.nc -o out.zarr --chunks time=1"

STALLING = """
import sys, time, dask
from ftorch_dask._cli import arguments
from ftorch_dask._io.results import store
put, done = store._put, []
def stall(*args):
    if len(done) == 5:
        open("stalled", "w").close()
        time.sleep(200)
    done.append(put(*args))
store._put = stall
dask.config.set(num_workers=1)
arguments.main(sys.argv[1:])
"""


def assert_written(path, data, param=PARAM, **options):
    written = xr.load_dataset(path)
    written.attrs.pop("ftorch_run", None)
    xr.testing.assert_identical(written, param(data, **options))
    assert not list(Path().glob(f"{path}.*"))
    return written


def chunk_files(folder):
    return {
        str(file.relative_to(folder)): file.stat().st_mtime_ns
        for name in ("heating", "rain")
        for file in Path(folder, name).glob("[0-9]*[0-9]")
    }
