"""The manual's code and the examples run as written."""

import re
import subprocess
import sys
from pathlib import Path

import dask
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code(page):
    return re.findall(
        r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", page.read_text(), re.S | re.M
    )


@pytest.mark.parametrize("page", [page for page in PAGES if code(page)], ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    with dask.config.set({}):
        for block in code(page):
            exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def run_example(name, folder):
    command = [sys.executable, str(ROOT / "examples" / f"{name}.py")]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def test_quickstart(tmp_path):
    error, signal = re.search(
        r"Error (\S+) K a day, on a mean of (\S+)\.\n", run_example("quickstart", tmp_path)
    ).groups()
    assert float(error) < 0.1 * float(signal)
    assert (tmp_path / "quickstart.png").exists()


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("yog", "sedimentation: differs"),
        ("cgdrag", "'drag'"),
        ("yog_response", "Saved"),
        ("ocean_eddies", "Saved"),
    ],
)
def test_published_example(name, printed, published_data, client, tmp_path, monkeypatch, capsys):
    example = __import__(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(example, "Client", lambda **options: client.as_current())
    example.main()
    assert printed in capsys.readouterr().out
