"""`report`: a table and plots of some results against the truth, from one pass over the data."""

import os
import re
from collections.abc import Hashable, Iterable
from typing import Any

import dask
import pandas as pd
import xarray as xr

from ftorch_dask._grids.time_labels import VALID_TIME, is_time, read_times
from ftorch_dask._io.location import Location
from ftorch_dask._io.results import tasks
from ftorch_dask._workflows.scoring import scores
from ftorch_dask._workflows.scoring.matching import Field, matched
from ftorch_dask._workflows.scoring.scores import Result, ScoringPass, Weights
from ftorch_dask._workflows.scoring.summaries import Sums
from ftorch_dask._workflows.weights import is_horizontal


def report(
    predicted: Result | dict[Any, Result],
    truth: Result,
    path: str | os.PathLike[str],
    *,
    weights: Weights = None,
    over: str | Iterable[Hashable] | None = None,
) -> pd.DataFrame:
    """Write a web page of scores, profiles, maps and histograms, from one pass over the data.

    Parameters
    ----------
    predicted, truth, weights
        As for `score`.
    path : path or URL
        It ends in ``.html``. The page needs no other file.
    over : str or list of str, optional
        The dims to score over. By default, all but levels and lead times, which get profiles.

    Returns
    -------
    pandas.DataFrame
        The page's table. It pools all cells, but takes r2 and correlation about each level's mean.

    Examples
    --------
    >>> import tempfile, xarray as xr
    >>> truth = xr.Dataset({"rain": ("time", [0.0, 2.0, 4.0])})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report({"wet": truth + 1}, truth, f"{folder}/report.html").bias.item()
    1.0
    """
    return assess(predicted, truth, Location.of(path), weights, over)[0]


def assess(
    predicted: Any, truth: Any, page: Location | None, weights: Weights, over: Any
) -> tuple[pd.DataFrame, xr.Dataset]:
    """Compute the table and the scores that it pools, and write any `page`."""
    if page and (page.suffix != ".html" or (page.is_local and not page.parent.is_dir())):
        raise ValueError(f"A report goes to a .html file in a folder that exists, not to {page}.")
    fields, sections = matched(predicted, truth), []
    for n, field in enumerate(fields):
        samples = [dim for dim in field.like.dims if _is_sample(field, dim)]
        dims = samples if over is None else scores.scored_dims(fields, over)
        # The table pools the dims that are left, so those of places and times need weights too.
        fields[n] = field.weighted(weights, dims + samples)._replace(wanted={"scores": Sums(dims)})
        if page:
            from ftorch_dask._io.report_page import Section, html  # which need the cli extra

            sections.append(Section(fields[n], dims))
            fields[n] = sections[n].field
    found = ScoringPass(fields).results()
    # Given DataArrays, Dask would fuse away a lazy coordinate that a baseline is computed from.
    arrays = [x for each in found for x in each.values()]
    values = dask.compute(*(x.data for x in arrays), scheduler=tasks.run)
    for x, computed in zip(arrays, values, strict=True):
        x.data = computed
    sums = [x["scores"] for x in found]
    numbers = scores.as_scores(fields, [x.chunk() for x in sums]).compute(scheduler="sync")
    rows = (scores.pooled(x).to_dataframe()[numbers.metric.values] for x in sums)
    keys = [(x.like.name, x.units) for x in fields]
    table = pd.concat(rows, keys=keys, names=["variable", "units"]).astype({"count": int})
    if page:
        page.replace(html(table, sections, found).encode())
    return table, numbers


def _is_sample(field: Field, dim: Hashable) -> bool:
    """Tell a dim of times, places or samples from one of levels or lead times."""
    labels = field.like.coords.variables.get(dim)
    if dim in getattr(field.like.coords.get(VALID_TIME), "dims", ()):
        return labels is None or bool((times := read_times(labels)) and times.calendar)
    named = re.fullmatch("(?i)n|n?(sample|batch|member|station|site|point)s?", str(dim))
    return bool(named) or is_time(dim, labels) or is_horizontal(field.source, dim)
