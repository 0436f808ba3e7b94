"""The manual's code and the examples run as written."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
from fortran_host import needs_compilers, shell

from ftorch_dask._cli import arguments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def code(page):
    return re.findall(
        r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", page.read_text(), re.S | re.M
    )


def run_page(page):
    names = {"__name__": "__main__"}
    with dask.config.set({}):
        for block in code(page):
            exec(compile(block, page.name, "exec"), names)
    return names


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name == "clusters.md"))
        for page in PAGES
        if code(page) and page != TUTORIAL
    ],
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


def test_the_tutorial_with_its_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, text = run_page(TUTORIAL), TUTORIAL.read_text()
    shown = re.search(r"^```text\n(.*?)  \.\.\.\n", text, re.S | re.M)[1]
    assert shown in (printed := capsys.readouterr().out)
    assert all(Path(picture).exists() for picture in re.findall(r"\((\w+\.png)\)", text))
    for command in re.findall(r"^\$ ftorch-dask (.*)", text, re.M):
        assert arguments.main(command.split()) == 0
    xr.testing.assert_equal(xr.open_zarr("convection.zarr"), names["out"])
    if shutil.which("gfortran"):
        Path("host.f90").write_text(re.search(r"^```fortran\n(.*?)^```", text, re.S | re.M)[1])
        shell(re.search(r"^\$ (gfortran .*)", text, re.M)[1], tmp_path)
        assert re.search(r"^\S+ mm a day\n", printed, re.M)[0] == shell("./host", tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def run_example(name, folder):
    command = [sys.executable, str(ROOT / "examples" / f"{name}.py")]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_quickstart(tmp_path):
    error, signal = re.search(
        r"Error (\S+) K a day, on a mean of (\S+)\.\n", run_example("quickstart", tmp_path)
    ).groups()
    assert float(error) < 0.1 * float(signal)
    assert (tmp_path / "quickstart.png").exists()


@needs_compilers
@pytest.mark.slow
def test_the_fortran_column_model_ends_where_a_rollout_does(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    __import__("column_model").main()
    moved, apart = map(float, re.findall(r"(\S+) K\.", capsys.readouterr().out))
    assert moved > 5 and apart == 0


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("yog", "sedimentation: differs"),
        ("cgdrag", "'drag'"),
        ("yog_response", "Leading eigenvalues"),
        ("ocean_eddies", "Saved"),
    ],
)
@pytest.mark.slow
def test_published_example(name, printed, published_data, client, tmp_path, monkeypatch, capsys):
    example = __import__(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(example, "Client", lambda **options: client.as_current())
    example.main()
    assert printed in capsys.readouterr().out


@pytest.mark.slow
def test_the_climsim_examples(published_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    __import__("climsim_lstm").main()
    __import__("climsim_training").main()
    r2 = dict(re.findall(r"^(\w+) .* (\S+) +\S+$", capsys.readouterr().out, re.M))
    assert float(r2["ptend_t"]) > 0.3
    assert float(r2["cam_out_NETSW"]) > 0.9
    # The model is random, so the file and a call agree only as two of its draws do.
    climsim, stored = __import__("climsim"), xr.load_dataset("climsim_lstm.nc").ptend_t
    assert xr.corr(climsim.lstm()(climsim.open_steps()).ptend_t, stored) > 0.99


def test_the_response_examples_tendencies_are_the_fortrans(published_data):
    published, example = __import__("published"), __import__("yog_response")
    out = published.yog()(published.yog_profiles()[0])
    fortran = published.open_file("yog/NN_test_output.nc")
    _, moistening = example.tendencies({name: x.values.T for name, x in out.items()})
    expected = (fortran.DQ_ADV + fortran.DQ_AUTO + fortran.DQ_SED).values.T
    assert np.isclose(example.STEP * moistening, expected, 1e-2, 1e-9).mean() > 0.9


@pytest.mark.slow
def test_the_ensemble_example(published_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    __import__("climsim_ensemble").main()
    assert float(re.search(r"by (\S+) K a day", capsys.readouterr().out)[1]) < 1e-2


def test_the_water_example(capsys):
    __import__("conserve_water").main()
    free, _, least, lost = map(float, re.findall(r"\S+e[-+]\d+", capsys.readouterr().out))
    assert free < -1e-3 and abs(least) < 1e-18 and lost < 1e-14


def test_the_fold_example(published_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    __import__("arctic_fold").main()
    printed = capsys.readouterr().out
    fold, edge = map(float, re.findall(r"by (\S+) mK", printed))
    assert fold < 1e-2 < 1 < edge
    assert "boundary is 'fold-T'" in printed


@pytest.mark.slow
def test_the_drift_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("emulator_drift.STEPS", 600)
    __import__("emulator_drift").main()
    first, last, ours, true = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert first < 0.1 < 2 < last
    assert ours == pytest.approx(true, rel=0.15)
