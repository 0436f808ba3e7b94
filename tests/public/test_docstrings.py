"""Every public name has a numpydoc docstring. pytest runs their examples as doctests."""

import inspect
import re
from pathlib import Path

import pytest
import xarray as xr

import ftorch_dask as fd
from ftorch_dask._checks.findings import Report
from ftorch_dask.sympl import TendencyComponent

# The methods of the other classes, such as Var, are for the package's own use.
# A TendencyComponent has only those of any sympl component, and its own example calls them.
WITH_METHODS = [fd.Parameterization, fd.Model, Report, type(xr.Dataset().ftorch)]
MEMBERS = {
    f"{cls.__name__}.{name}": member
    for cls in WITH_METHODS
    for name, member in vars(cls).items()
    if name == "__call__" or not name.startswith("_")
}
PUBLIC = (
    {name: getattr(fd, name) for name in fd.__all__}
    | {cls.__name__: cls for cls in (Report, TendencyComponent)}
    | {name: member for name, member in MEMBERS.items() if inspect.isfunction(member)}
)


def sections(docstring):
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.cleandoc(docstring), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def described(section):
    """List the names in a section that have a description below them."""
    headings = re.findall(r"^(\S.*?)(?: : .*)?\n    \S", section, re.M)
    return [name.lstrip("*") for heading in headings for name in heading.split(", ")]


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name):
    public = PUBLIC[name]
    found = sections(public.__doc__)
    assert ">>> " in found["Examples"]
    if public is fd.ModelError:  # it has the built-in signature
        return
    signature = inspect.signature(public)
    arguments = set(signature.parameters) - {"self"}
    assert set(described(found.get("Parameters", ""))) == arguments
    if inspect.isfunction(public) and signature.return_annotation not in (None, "None"):
        assert described(found["Returns"])


def test_properties_have_a_docstring_or_are_arguments():
    arguments = {f"Parameterization.{x}" for x in inspect.signature(fd.Parameterization).parameters}
    bare = {name for name, x in MEMBERS.items() if isinstance(x, property) and not x.__doc__}
    assert bare <= arguments


def test_the_reference_lists_every_name():
    reference = (Path(__file__).parents[2] / "docs" / "reference.rst").read_text()
    assert set(fd.__all__) <= set(re.findall(r"^\.\. auto\w+:: (\w+)$", reference, re.M))


def test_type_checkers_see_every_name_where_it_is():
    lines = re.findall(r"^ +from (\S+) import (.*)", inspect.getsource(fd), re.M)
    imports = {(home, x) for home, names in lines for x in re.findall(r"(\w+) as \1\b", names)}
    assert imports == {(getattr(fd, name).__module__, name) for name in fd.__all__}
