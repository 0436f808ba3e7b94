"""The command, `save` and `load`, against an S3 server on loopback."""

import json
import subprocess
import sys
import time
import uuid
from pathlib import Path

import fsspec
import pytest
import xarray as xr
from commands import PARAM, STALLING

import ftorch_dask as fd
from ftorch_dask._io.location import Location

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def options():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    yield {"endpoint_url": url, "key": "dummy", "secret": "hush"}
    server.stop()


@pytest.fixture(autouse=True)
def quiet(monkeypatch, caplog):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    caplog.set_level("ERROR", "werkzeug")


@pytest.fixture
def fs(options):
    return fsspec.filesystem("s3", use_listings_cache=False, **options)


@pytest.fixture
def bucket(fs):
    fs.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


@pytest.fixture
def flag(options):
    return "--storage-options " + ",".join(map("=".join, options.items()))


@pytest.fixture
def read(options):
    return lambda url: xr.open_zarr(url, storage_options=options | {"use_listings_cache": False})


def test_save_and_load(bucket, options, data, run):
    PARAM.save(f"{bucket}/m.pt", storage_options=options)
    xr.testing.assert_identical(
        fd.load(f"{bucket}/m.pt", storage_options=options)(data), PARAM(data)
    )
    as_json = json.dumps(options, separators=(",", ":"))
    assert "Var('T'" in run(f"inspect {bucket}/m.pt --storage-options {as_json}")


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_64BIT", "zarr"])
def test_inputs(run, fs, bucket, options, flag, data, format, client):
    for name, steps in {"a": [0, 1], "b": [2, 3, 4, 5]}.items():
        part = data.isel(time=steps)
        if format == "zarr":
            part.to_zarr(f"{bucket}/in/{name}", storage_options=options, zarr_format=2)
        else:
            part.to_netcdf("part.nc", format=format)
            fs.put_file("part.nc", f"{bucket}/in/{name}")
    where = f"--scheduler {client.scheduler.address}"
    run(f"apply m.pt {bucket}/in/* -o {bucket}/out.nc {flag} --chunks time=3 {where}")
    fs.get_file(f"{bucket}/out.nc", "out.nc")
    xr.testing.assert_identical(xr.load_dataset("out.nc"), PARAM(data))
    assert [Path(x).name for x in fs.ls(bucket)] == ["in", "out.nc"]


def test_a_kill_in_the_middle(run, refused, fs, bucket, flag, read, data):
    line = f"apply m.pt in.nc -o {bucket}/out.zarr --chunks time=1 {flag}"
    with subprocess.Popen([sys.executable, "-c", STALLING, *line.split()]) as process:
        try:
            while not Path("stalled").exists():
                assert process.poll() is None
                time.sleep(0.05)
            refused(f"{line} --resume", "Another run is writing")
        finally:
            process.kill()
    with pytest.raises(FileNotFoundError):
        read(f"{bucket}/out.zarr")
    refused(line, "unfinished run")
    refused(f"check m.pt {bucket}/out.zarr {flag}", "No file or folder")
    assert "Computed 6 of" not in run(f"{line} --resume")
    xr.testing.assert_equal(read(f"{bucket}/out.zarr"), PARAM(data))
    assert [Path(x).name for x in fs.ls(bucket)] == ["out.zarr"]
    assert b"hush" not in fs.cat_file(f"{bucket}/out.zarr/.zmetadata")


def test_overwrite_and_append(run, refused, interrupted, fs, bucket, flag, read, data, monkeypatch):
    line = f"apply m.pt in.nc -o {bucket}/out.zarr {flag} --chunks time=1"
    run(f"{line} --sel time=2000-01-01 --rename rain=old --zarr-format 3")
    run(f"{line} --sel time=2000-01-02 --rename rain=old --append time")
    refused(line, "--overwrite")
    send = Location.send

    def copy_until_published(file, target):
        return send(file, target) if ".partial" in target.path else 1 / 0

    interrupted(f"{line} --overwrite")
    xr.testing.assert_equal(read(f"{bucket}/out.zarr"), PARAM(data, rename={"rain": "old"}))
    with monkeypatch.context() as patch:
        patch.setattr(Location, "send", copy_until_published)  # a kill while it is replaced
        refused(f"{line} --resume", "division")
    with pytest.raises(FileNotFoundError):
        read(f"{bucket}/out.zarr")
    assert "Computed 0 of 6" in run(f"{line} --resume")
    xr.testing.assert_equal(read(f"{bucket}/out.zarr"), PARAM(data))
    assert not [name for name in fs.find(bucket) if "old" in name or "partial" in name]
    refused(
        f"apply m.pt {bucket}/out.zarr -o {bucket}/out.zarr --overwrite {flag}", "over the input"
    )
