import errno

import numpy as np
import pytest
import xarray as xr
from commands import CHUNKED, PARAM
from support import field

from ftorch_dask._cli.arguments import main
from ftorch_dask._io.results import store, tasks


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """In a folder with m.pt and in.nc."""
    monkeypatch.chdir(tmp_path)
    temperature = (250 + 10 * field(time=6, lev=3, x=5)).assign_attrs(units="K")
    coords = {"time": xr.date_range("2000", periods=6, freq="7h"), "x": np.arange(5.0)}
    data = xr.Dataset({"T": temperature, "ps": field(time=6, x=5)}, coords, {"title": "run"})
    data["ps"][2] = np.nan
    data.to_netcdf("in.nc")
    PARAM.save("m.pt")
    return data


@pytest.fixture
def run(capsys):
    def run(line, status=0, warning=None):
        got = main(line.split())
        captured = capsys.readouterr()
        assert got == status, captured.err
        assert warning in captured.err if warning else not captured.err, captured.err
        return captured.out

    return run


@pytest.fixture
def refused(capsys):
    def refused(line, words):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        (message,) = capsys.readouterr().err.splitlines()
        assert status != 0
        assert words in message

    return refused


@pytest.fixture
def interrupted(refused, monkeypatch):
    """Leave an unfinished store, as a disk that fills at the last time step does."""
    put, run, refusals = store._put, tasks.run, []

    def until_full(block, cells, target):
        if cells[0].start == 5:
            return refusals.append(OSError(errno.ENOSPC, "No space left on device"))
        return put(block, cells, target)

    def failing_last(graph, keys):  # whichever chunk Dask starts with
        run(graph, keys)
        raise refusals.pop()

    def interrupted(line=CHUNKED):
        with monkeypatch.context() as patch:
            patch.setattr(store, "_put", until_full)
            patch.setattr(tasks, "run", failing_last)
            refused(line, "No space left on device. What was written is kept in out.zarr")

    return interrupted
