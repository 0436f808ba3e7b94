"""The cost of planning, counted in lines run, which carry no timing noise."""

import sys

import torch
from support import field

import ftorch_dask as fd


def lines_run(outputs):
    data = field(x=4, lev=2).assign_coords(crs=0).assign_attrs(grid_mapping="crs").chunk()
    results = fd.Concat(*(f"y{i}" for i in range(outputs)))
    param = fd.Parameterization(torch.nn.Linear(2, outputs), fd.Var("T", "lev"), results)
    param(data)  # which tries the model, once
    count, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if frame.f_globals.get("__name__", "").startswith("ftorch_dask") else None

    sys.settrace(trace)
    try:
        param(data)
    finally:
        sys.settrace(before)
    return count


def test_each_output_costs_as_much_as_the_one_before():
    few, more, most = map(lines_run, (5, 55, 105))
    assert most - more < 1.02 * (more - few)
