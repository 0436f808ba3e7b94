"""NEMO, WRF and ORCA files, as those models save them."""

import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import ftorch_dask as fd

EDDIES = fd.Parameterization(
    torch.nn.Conv2d(3, 2, 3),
    fd.Concat(fd.Var("uoce", at="U"), fd.Var("voce", at="V"), "toce"),
    fd.Concat(fd.Var("su", at="U"), "heating"),
    halo={"y": 1, "x": 1},
    missing="fill",
)


def test_nemo_5_with_its_mesh(run, published_data):
    folder, dims = published_data / "nemo5", ("time_counter", "deptht", "y", "x")
    mesh, plain = xr.load_dataset(folder / "mesh_mask.nc"), xr.Dataset()
    for at, name in zip("TUV", ("toce", "uoce", "voce"), strict=True):
        (file,) = folder.glob(f"*_{at}.nc")
        wet = mesh[f"{at.lower()}mask"].values
        plain[name] = dims, np.where(wet, xr.load_dataset(file)[name].values, np.nan)
    expected = EDDIES(plain, boundary="edge")
    masks = {"toce": "tmask", "uoce": "umask", "voce": "vmask"}
    out = EDDIES(fd.open_archive(f"{folder}/*.nc"), boundary="edge", mask=masks)
    assert_allclose(out.su, expected.su, atol=1e-5)
    EDDIES.save("m.pt")
    line = f"apply m.pt {folder}/*.nc --boundary edge --mask tmask,uoce=umask,voce=vmask"
    run(f"{line} -o out.nc")
    out = xr.load_dataset("out.nc")
    for name in ("su", "heating"):
        assert_allclose(out[name], expected[name], atol=1e-5)
    assert out.time_counter.dt.calendar == "360_day"
    run(f"{line} -o mean.nc --mean y,x --weights e1t,e2t --sel time_counter=0001")
    area = xr.DataArray((mesh.e1t * mesh.e2t).values[0], dims=("y", "x"))
    mean = expected.heating.weighted(area).mean(["y", "x"])
    assert_allclose(xr.load_dataset("mean.nc").heating, mean, rtol=1e-5)


@pytest.mark.parametrize("rename", ["", "--rename x=x_grid_T,y=y_grid_T"])
def test_nemo_5_by_either_name(run, published_data, rename):
    net, folder = torch.nn.Conv2d(1, 1, 3), published_data / "nemo5"
    param = fd.Parameterization(net, fd.Concat("toce"), "s", halo={"y": 1, "x": 1}, missing="fill")
    param.save("m.pt")
    files = f"{folder}/*_T.nc {folder}/mesh_mask.nc"
    run(f"apply m.pt {files} -o o.nc --mask tmask --boundary 0 {rename}")
    out = xr.load_dataset("o.nc")
    assert out.s.dims[-1] == ("x_grid_T" if rename else "x")
    assert_array_equal(out.s.notnull(), xr.load_dataset(folder / "mesh_mask.nc").tmask)


@pytest.mark.parametrize("name", ["Time", "Times"])
def test_wrf_by_its_times(run, published_data, name):
    file = published_data / "wrf" / "ci_test_file.nc"
    fd.Parameterization(torch.nn.Tanh(), "Q2", "y").save("m.pt")
    given = xr.load_dataset(file)
    texts = given.Times.values.astype(str)
    run(f"apply m.pt {file} -o out.zarr --sel {name}=:{texts[1]} --append {name} --keep Times")
    run(f"apply m.pt {file} -o out.zarr --sel {name}={texts[2]}: --append {name} --keep Times")
    out = xr.load_dataset("out.zarr")
    assert_array_equal(out.Time.dt.strftime("%Y-%m-%d_%H:%M:%S"), texts)
    assert_allclose(out.y, np.tanh(given.Q2), rtol=1e-6)


def test_orca_without_its_ghost_cells(run, published_data):
    file, how = published_data / "orca2" / "ctorca.nc", {"halo": {"y": 1, "x": 1}, "vectors": []}
    net = torch.nn.Conv2d(1, 1, 3)
    fd.Parameterization(net, fd.Concat("sosstsst"), "s", **how).save("m.pt")
    run(f"apply m.pt {file} -o out.nc --isel y=0:-1,x=1:-1 --boundary y=nan:fold-T")
    with torch.no_grad():  # the ghost cells are the halo
        expected = net(torch.tensor(xr.load_dataset(file).sosstsst.values[:, None]))
    assert_allclose(xr.load_dataset("out.nc").s[:, 1:], expected[:, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--boundary y=nan:fold-T", "ghost"),
        ("--isel y=0:-1,x=1:-1 --boundary y=nan:fold-F", "fold"),
    ],
)
def test_orca_with_ghost_cells_or_the_wrong_fold(refused, published_data, options, words):
    how = {"halo": {"y": 1, "x": 1}, "vectors": []}
    fd.Parameterization(torch.nn.Conv2d(1, 1, 3), fd.Concat("sosstsst"), "s", **how).save("m.pt")
    refused(f"apply m.pt {published_data}/orca2/ctorca.nc -o out.nc {options}", words)


def test_cams_snapshots_are_chosen_by_their_labels(run, published_data):
    fd.Parameterization(torch.nn.Tanh(), "RELHUM", "y").save("m.pt")
    run(f"apply m.pt {published_data}/cam/scam_h1.nc -o out.nc --sel time=1974-08-30T12:00")
    assert list(xr.load_dataset("out.nc").time.dt.strftime("%d %H:%M")) == ["30 12:00"]
