"""A report's web page, and the figures in it."""

import base64
import functools
import io
import itertools
import math
import re
from collections.abc import Hashable, Iterable
from typing import Any

import jinja2
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.colors import CenteredNorm, Normalize, to_hex
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from ftorch_dask._grids.time_labels import is_time, read_times
from ftorch_dask._spec.horizontal import GEOGRAPHIC, in_radians
from ftorch_dask._workflows.scoring.matching import Field
from ftorch_dask._workflows.scoring.scores import pooled
from ftorch_dask._workflows.scoring.summaries import Histograms, Sums, bars
from ftorch_dask._workflows.weights import is_horizontal, positions_along

_Axis = tuple[np.ndarray, str, bool]  # its numbers, its label, and whether it runs downwards
_TITLES = {"mae": "MAE", "rmse": "RMSE", "r2": "R²", "crps": "CRPS"}
_PRESSURE = "(?i)[hk]?pa|mb(ar)?|millibars?|dbar"
_LATITUDE = "latitude (°N)"
_R2_ENDS = [-1, 0], [0.9, 1.1]  # limits for an axis's ends, or one hopeless level hides the rest
_HOPELESS = -1000  # an R², where errors are 30 times the truth's own spread
_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #882255 #999933".split()
_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Scores</title><style>
body {font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 1260px; margin: 2em auto}
table {border-collapse: collapse; font-variant-numeric: tabular-nums} p, small {color: #555}
td, th {padding: .2em .9em; border-bottom: 1px solid #ddd; text-align: right}
td:nth-child(-n+3), th:nth-child(-n+3) {text-align: left} img {max-width: 100%}
h2 {border-top: 1px solid #888; padding-top: .6em} small {font-weight: normal}
figure {display: inline-block; margin: .6em 0} figcaption {font-weight: 600; padding-left: 1em}
</style><h1>Scores against the truth</h1>
<table><tr>{% for x in table.reset_index() %}<th>{{ titles.get(x, x) }}{% endfor %}
{% for (name, units, model), row in table.iterrows() %}
<tr><td>{{ name }}<td>{{ units }}<td><b style="color: {{ colours[model] }}">■</b> {{ model }}
<td>{{ "{:,.0f}".format(row.iloc[0]) }}{% for x in row[1:] %}<td>{{ "%#.4g" % x }}{% endfor %}
{% endfor %}</table><p>Bias is the prediction less the truth.
Grey cells and “nan” have no truth, a constant one, or a model's own NaN.
A model whose R² is below -1000 may lie off the scales.
{% for x, found in parts %}<h2>{{ x.like.name }} <small>{{ x.like.attrs.long_name }}</small></h2>
<p>Scored over {{ x.over | join(", ") }}, with
{{ "weights along " ~ x.weighted | join(", ") if x.weighted else "equal weights" }}.
R² and correlation are about the mean over those dims.
{% if x.levels %}The table, maps and histogram pool all of {{ x.levels | join(", ") }}.{% endif %}
</p>{% for title, figure in x.figures(found, colours).items() %}
<figure><figcaption>{{ title }}</figcaption><img alt="{{ title }}"
width="{{ (100 * figure.get_figwidth()) | int }}" src="data:image/png;base64,{{ png(figure) }}">
</figure>{% endfor %}{% endfor %}</html>"""


def html(table: pd.DataFrame, sections: list["Section"], found: Iterable[Any]) -> str:
    """Give the page, with the figures of what was `found` for each section."""

    def png(figure: Figure) -> str:
        figure.savefig(file := io.BytesIO(), dpi=150)
        return base64.b64encode(file.getvalue()).decode()

    models = table.index.unique("model")
    many = map(to_hex, colormaps["turbo"](np.linspace(0.05, 0.95, len(models))))
    colours = dict(zip(models, many if len(models) > len(_COLOURS) else _COLOURS, strict=False))
    page, parts = jinja2.Template(_PAGE, autoescape=True), zip(sections, found, strict=True)
    return page.render(table=table, parts=parts, colours=colours, titles=_TITLES, png=png)


class Section:
    """One variable's part of the page. Its `field` asks for the summaries that it draws."""

    def __init__(self, field: Field, over: list[Hashable]) -> None:
        self.like, sizes = field.like, field.like.sizes
        self.over = [dim for dim in sizes if dim in over]
        self.levels = [dim for dim in sizes if dim not in over and sizes[dim] > 1]
        self.weighted = [dim for dim in sizes if any(dim in x.dims for x in field.factors)]
        wanted = {**field.wanted, "bars": Histograms(list(sizes))}
        flat = (dim for dim in self.over if is_horizontal(field.source, dim))
        self._flat = {dim: sizes[dim] for dim in flat if sizes[dim] > 1}
        self._places: dict[str, xr.Variable] = {}
        for axis, x in (x for dim in self._flat for x in positions_along(field.source, dim)):
            degrees = 180 / np.pi if in_radians(x.attrs) else 1
            # WRF repeats its positions at each time. A nest that moves is drawn by its own axes.
            steps = [d for d, n in x.sizes.items() if n == 1 or is_time(d, None)]
            x, last = (x.isel(dict.fromkeys(steps, i)) for i in (0, -1))
            if axis not in self._places and {*x.dims} <= {*self._flat} and x.equals(last):
                x = (x := degrees * field.aligned(x.compute())).where(abs(x) < 720)
                self._places |= {axis: x} if x.count() else {}
        if 2 in (len(self._places), len(self._flat)):
            wanted["map"] = Sums([dim for dim in sizes if dim not in self._flat])
        lat = self._places.get("latitude", xr.Variable((), 0))
        cells = math.prod(
            sizes[dim] for dim in (self.over if len(self._places) == 1 else self._flat)
        )
        if (bands := min(36, len(np.unique(lat)) // 2, cells // 32)) > 1:
            self._edges = np.linspace(float(lat.min()), float(lat.max()), bands + 1)
            wanted["bands"] = Sums(over, {"latitude": self._edges})
        self.field = field._replace(wanted=wanted, places=[lat] * (bands > 1))

    def figures(self, found: dict[str, xr.DataArray], colours: dict) -> dict[str, Figure]:
        """Draw each figure, and name it by what it shows."""
        self._colours = [*(colours[model] for model in self.field.models), "black"]
        # One model that blew up would hide the others, so it sets no scale.
        wild = pooled(found["scores"]).r2.values < _HOPELESS
        self._tame = ~wild | wild.all()
        drawn = {f"Scores by {dim}": self._profiles(found["scores"], dim) for dim in self.levels}
        for name in ("mean", "bias") if "map" in found else ():
            drawn[f"{name.title()} at each place"] = self._maps(found["map"], name)
        if "bands" in found:
            drawn["R² by latitude"] = self._bands(found["bands"])
        return drawn | {"Histogram of all values": self._histogram(found["bars"].values)}

    def _lines(self, ax: Any, lines: Any, legend: bool = True, notes: Any = (), **how: Any) -> None:
        """Draw each model's x and y in its colour, and then any of the truth."""
        pairs = zip(lines, self._colours, strict=False)
        drawn = [ax.plot(*x, color=colour, **how)[0] for x, colour in pairs]
        if legend:
            names = itertools.zip_longest([*self.field.models, "truth"][: len(drawn)], notes)
            ax.legend(drawn, [_label(*each) for each in names], fontsize=8)

    def _profiles(self, sums: xr.DataArray, dim: Hashable) -> Figure:
        along, label, down = _axis(self.like, dim)
        found, along = pooled(sums, dim).isel({dim: along.argsort()}), np.sort(along)
        upright = not read_times(self.like[dim].variable)
        names = ["mean", "bias", "rmse", "r2", *["crps", "spread"] * bool(found.spread.max() > 0)]
        figure, axes = _figure(len(names), 11.6 / len(names), sharey=upright)

        def oriented(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return (x, along) if upright else (along, x)

        for ax, name in zip(axes, names, strict=True):
            series = [*found[name].values, *found.truth.values[: name == "mean"]]
            self._lines(ax, map(oriented, series), name == "mean")
            own, other = (ax.xaxis, ax.yaxis) if upright else (ax.yaxis, ax.xaxis)
            own.set_label_text(_label(_TITLES.get(name, name), self.field.units * (name != "r2")))
            other.set(label_text=label * (name == "mean" or not upright), inverted=down)
            if self.like[dim].dtype.kind in "OSU" and upright:
                other.set_ticks(along, list(map(_label, self.like[dim].values)))
            if name == "r2":
                low = (oriented(np.where(x < -1, -1, np.nan)) for x in series)  # off the axis
                self._lines(ax, low, False, marker="<" if upright else "v", ls="", clip_on=False)
                own.set_view_interval(*own.get_view_interval().clip(*_R2_ENDS), ignore=True)
                continue
            if name != "mean":
                (ax.axvline if upright else ax.axhline)(0, color="0.5", linewidth=0.8)
            if not self._tame.all():
                shown = np.append(found[name][self._tame], series[-1] if name == "mean" else 0)
                low, high = np.percentile(shown[np.isfinite(shown)].tolist() or 0, [0, 100])
                margin = (high - low or 1) / 20
                own.set_view_interval(low - margin, high + margin, ignore=True)
        return figure

    def _bands(self, sums: xr.DataArray) -> Figure:
        r2 = pooled(sums, "latitude_bins", *self.levels[-1:]).r2.values
        lat = (self._edges[1:] + self._edges[:-1]) / 2, _LATITUDE, False
        if self.levels:
            panels = list(zip(self.field.models, r2.transpose(0, 2, 1), strict=True))
            return _panels(lat, _axis(self.like, self.levels[-1]), panels, "R²", Normalize(0, 1))
        figure, (ax,) = _figure(1)
        self._lines(ax, [(lat[0], x) for x in r2])
        ax.set(xlabel=_LATITUDE, ylabel="R²", ylim=np.clip(ax.get_ylim(), *_R2_ENDS))
        return figure

    def _maps(self, sums: xr.DataArray, name: str) -> Figure:
        found, (x, y, places, cells) = pooled(sums, *self._flat), self._pixels
        fields: list[Any] = [("truth", found.truth[0])] * (name == "mean")
        fields += zip(self.field.models, found[name], strict=True)
        # The truth sets the scale of the means, and a few wild cells set none.
        values = np.ravel(found.truth[0] if name == "mean" else found.bias[self._tame])
        values = values[np.isfinite(values)]
        low, high = np.percentile(values if values.size else 0, [0.5, 99.5])
        signed = name == "bias" or min(-low, high) > 0.2 * max(-low, high)
        norm = CenteredNorm(0, max(-low, high) or 1) if signed else Normalize(low, high)
        weights = np.ravel(sums[3, 0].sum([d for d in sums.dims[2:] if d not in self._flat]))

        @np.errstate(invalid="ignore")
        def at_each_place(each: Any) -> np.ndarray:
            totals = np.bincount(places, np.where(weights > 0, weights * np.ravel(each), 0))
            return np.append(totals / np.bincount(places, weights), np.nan)[cells]

        panels = [(title, at_each_place(each)) for title, each in fields]
        return _panels(x, y, panels, _label(name, self.field.units), norm)

    @functools.cached_property
    def _pixels(self) -> tuple[_Axis, _Axis, np.ndarray, np.ndarray]:
        """Give a map's axes, each cell's place, and each pixel's nearest place, or -1 for none.

        Samples that were flattened over time share their places.
        """
        if len(self._places) < 2:
            y, x = (_axis(self.like, dim) for dim in self._flat)
            places = np.arange(len(y[0]) * len(x[0]))
            return x, y, places, places.reshape(len(y[0]), -1)
        lat, lon = (np.ravel(self._places[axis].set_dims(self._flat)) for axis in GEOGRAPHIC)
        distinct, places = np.unique(lat + 1j * lon, return_inverse=True)
        lat, lon = distinct.real, distinct.imag
        known = np.flatnonzero(np.isfinite(lat + lon) & ((lat != -1) | (lon != -1)))
        lat, lon = lat[known], lon[known]
        lon = min(lon % 360, (lon + 180) % 360 - 180, key=lambda x: np.ptp(x) // 45)
        xs, ys = (  # stations may lie on one line
            np.linspace(x.min(), x.max(), n) + np.linspace(-1, 1, n) * (np.ptp(x) == 0)
            for x, n in ((lon, 480), (lat, 320))
        )
        tree = KDTree(_on_sphere(lat, lon))
        # A pixel is off the grid if it is further from it than nearly any cell from its neighbours.
        apart = tree.query(tree.data[:: len(known) // 5000 + 1], min(5, len(known)))[0].T[-1]
        reach = 0.8 * np.percentile(apart, 99)
        if len({x.dims for x in self._places.values()}) > 1:  # a regular grid's cells may be long
            reach = max(reach, *(np.radians(np.median(np.diff(np.unique(x)))) for x in (lat, lon)))
        nearest = tree.query(_on_sphere(ys[:, None], xs), distance_upper_bound=reach)[1]
        axes = (xs, "longitude (°E)", False), (ys, _LATITUDE, False)
        return *axes, places, np.append(known, -1)[nearest]

    def _histogram(self, series: np.ndarray) -> Figure:
        (figure, (ax,)), lines, ranges, units = _figure(1), [], [], self.field.units
        widths = series[:, 0, 1] - series[:, 0, 0]
        shared = widths.max(initial=0, where=widths <= 4 * widths[-1])  # so that peaks compare
        for (left, weights), own in zip(series, widths, strict=True):
            left, weights = bars(left, weights, width := max(shared, own))
            used = len(np.trim_zeros(weights, "b"))
            ranges.append(f"{left[0]:.3g} to {left[0] + used * width:.3g}" * bool(used))
            used = used if np.count_nonzero(weights) > 1 else 0
            lines.append((left[:used] + width / 2, weights[:used] / width / weights.sum()))
        self._lines(ax, lines, notes=ranges, drawstyle="steps-mid", linewidth=1)
        if used:  # the truth sets the range, or one model that blew up would hide the others
            ends = left[0] + used * width * np.array([-1, 2])
            ax.set(xlim=np.clip(ax.get_xlim(), *ends), yscale="log")
        per = units and f"per {units}"
        ax.set(xlabel=_label(self.like.name, units), ylabel=_label("density", per))
        return figure


def _label(name: object, units: object = "") -> str:
    """Give a name with its units, which matplotlib will not read as mathematics."""
    return (f"{name} ({units})" if units else str(name)).replace("$", r"\$")


def _axis(like: xr.DataArray, dim: Hashable) -> _Axis:
    along = (n for n, x in like.coords.items() if x.dims == (dim,) and dim not in like.coords)
    dim = next((n for n in along if re.fullmatch(_PRESSURE, str(like[n].attrs.get("units")))), dim)
    x, units = like[dim], str(like[dim].attrs.get("units", ""))
    if times := read_times(x.variable):
        days = (times.ticks - bool(times.calendar) * times.ticks[0]) / 86400e3
        return days, "days from the first step" if times.calendar else "lead time (days)", False
    down = re.fullmatch(_PRESSURE, units)
    down = down or re.match("(?i)depth" if units else "(?i)depth|p?lev|pres|p$", str(dim))
    down = down or re.search("sigma|pressure", str(x.attrs.get("standard_name")))
    if dim not in like.coords or x.dtype.kind not in "iuf":
        return np.arange(x.size), _label(dim, "index"), bool(down)
    positive = str(x.attrs.get("positive", "down" if down else "up"))
    return x.values, _label(dim, units), positive.lower() == "down"


def _on_sphere(lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
    y, x = np.radians(np.broadcast_arrays(lat, lon))
    return np.stack([np.cos(y) * np.cos(x), np.cos(y) * np.sin(x), np.sin(y)], -1)


def _figure(count: int, width: float = 3.6, **options: Any) -> tuple[Figure, Any]:
    figure = Figure((count * width + 0.8, 3), layout="constrained")
    axes = figure.subplots(1, count, squeeze=False, **options)[0]
    for ax in axes:
        ax.locator_params("x", nbins=4 if width < 3.6 else "auto")
        ax.ticklabel_format(scilimits=(-3, 4), useOffset=False)
    return figure, axes


def _panels(x: _Axis, y: _Axis, fields: list[Any], label: str, norm: Normalize) -> Figure:
    """Draw fields side by side, on one scale of colours. Cells with no value are grey."""
    figure, axes = _figure(len(fields), sharey=True)
    cmap = "RdBu_r" if isinstance(norm, CenteredNorm) else "viridis"
    for ax, (title, values) in zip(axes, fields, strict=True):
        mesh = ax.pcolormesh(x[0], np.sort(y[0]), values[y[0].argsort()], norm=norm, cmap=cmap)
        ax.set(title=_label(title), xlabel=x[1], facecolor="0.8")
    axes[0].yaxis.set(label_text=y[1], inverted=y[2])
    figure.colorbar(mesh, ax=axes, label=label, extend="min" if label == "R²" else "both", pad=0.02)
    return figure
