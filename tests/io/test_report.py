import base64
import io
import warnings
from html.parser import HTMLParser

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from PIL import Image
from support import field, mlp

import ftorch_dask as fd


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [x for key, x in attrs if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def drawn(tmp_path, monkeypatch):
    """Write a report with no warning. Give its table, and its figures in place of their pixels."""

    def drawn(*args, **options):
        figures = []
        monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
        with warnings.catch_warnings(action="error"):
            return fd.report(*args, tmp_path / "report.html", **options), figures

    return drawn


@pytest.fixture
def truth():
    lev = ("lev", [900.0, 500, 200], {"units": "hPa"})
    coords = {"lev": lev, "lat": np.linspace(-82.5, 82.5, 12), "lon": np.arange(0, 360, 20)}
    heating = field(time=4, lev=3, lat=12, lon=18) + xr.DataArray([0, 50, 100], dims="lev")
    return xr.Dataset({"heating": heating.assign_attrs(units="K day-1")}, coords)


def mesh(ax):
    """A panel's values, labelled with the centres of its cells."""
    corners = ax.collections[0].get_coordinates()
    x, y = ((a[1:] + a[:-1]) / 2 for a in (corners[0, :, 0].data, corners[:, 0, 1].data))
    return xr.DataArray(ax.collections[0].get_array().filled(np.nan), [("y", y), ("x", x)])


def test_each_of_many_models_has_its_own_colour(drawn):
    truth = field(time=20).to_dataset(name="rain")
    _, (histogram,) = drawn({n: truth + n for n in range(12)}, truth)
    assert len({x.get_color() for x in histogram.axes[0].lines}) == 13


def test_the_table_and_the_figures(truth, drawn):
    error = 0.5 * field(seed=1, **truth.heating.sizes) + truth.lat / 90
    models = {"a": (truth + error).chunk(time=1, lat=5), "b": truth - 0.25}
    table, (profiles, means, biases, bands, histogram) = drawn(models, truth)
    over, area = ["time", "lat", "lon"], np.cos(np.radians(truth.lat))
    square, variance = (error**2).weighted(area).mean(), truth.heating.weighted(area).var(over)
    assert table.loc["heating", "K day-1", "a"].r2 == pytest.approx(
        float(1 - square / variance.mean())
    )
    assert table.bias.tolist() == pytest.approx([float(error.weighted(area).mean()), -0.25], 1e-4)

    labels = [ax.get_xlabel() for ax in profiles.axes]
    assert labels == ["mean (K day-1)", "bias (K day-1)", "RMSE (K day-1)", "R²"]
    scores = fd.score(models, truth, over).heating.sortby("lev")
    np.testing.assert_allclose(profiles.axes[3].lines[0].get_xdata(), scores.sel(metric="r2")[0])
    for ax in (profiles.axes[0], bands.axes[0]):
        assert (ax.get_ylabel(), ax.yaxis_inverted()) == ("lev (hPa)", True)
    colours = {
        tuple(x.get_color() for x in ax.lines[:2]) for ax in (*profiles.axes, *histogram.axes)
    }
    assert len(colours) == 1
    assert len(set(*colours)) == 2

    assert [ax.get_title() for ax in means.axes[:3]] == ["truth", "a", "b"]
    assert biases.axes[-1].get_ylabel() == "bias (K day-1)"
    low, high = biases.axes[0].collections[0].get_clim()
    assert low == -high < 0
    shown = mesh(biases.axes[0]).sel(y=truth.lat, x=truth.lon, method="nearest")
    np.testing.assert_allclose(shown, error.mean(["time", "lev"]), atol=1e-5)
    r2 = fd.score(models["a"], truth, over, by={"lat": np.linspace(-82.5, 82.5, 7)}).heating
    np.testing.assert_allclose(mesh(bands.axes[0]), r2.sel(metric="r2").sortby("lev").T)

    centres, density = histogram.axes[0].lines[-1].get_data()
    edges = np.append(centres, 2 * centres[-1] - centres[-2]) - (centres[1] - centres[0]) / 2
    weights = area.broadcast_like(truth.heating).values
    np.testing.assert_allclose(
        density, np.histogram(truth.heating, edges, weights=weights, density=True)[0]
    )
    assert edges[0] <= truth.heating.min() < truth.heating.max() < edges[-1]
    assert histogram.axes[0].get_yscale() == "log"


def test_the_table_is_weighted_along_the_dims_that_it_pools(truth, drawn):
    error, area = truth.lat**2 + truth.lev, np.cos(np.radians(truth.lat))
    truth["dp"] = "lev", [1.0, 2, 7]
    predicted = truth[["heating"]] + error
    table, _ = drawn(predicted, truth, over=["time", "lon"])
    assert table.bias.item() == pytest.approx(float(error.weighted(area).mean()))
    table, _ = drawn(predicted, truth, weights="dp")
    assert table.bias.item() == pytest.approx(float(error.weighted(area * truth.dp).mean()))


def test_levels_with_no_labels_run_downwards_as_in_climsim(drawn):
    truth = field(sample=9, lev=3)
    assert drawn(2 * truth, truth)[1][0].axes[0].yaxis_inverted()


@pytest.mark.parametrize("grid", ["curvilinear", "unstructured", "radians"])
def test_maps_put_each_cell_in_its_place(grid, drawn):
    y, x = xr.broadcast(
        xr.DataArray(np.linspace(-1, 1, 40), dims="j"),
        xr.DataArray(np.linspace(-1, 1, 50), dims="i"),
    )
    lat, lon = 40 + 10 * (y + x), (15 * (x - y)) % 360  # a diamond, across Greenwich
    scale, units = (np.pi / 180, "radians") if grid == "radians" else (1, "degrees")
    coords = {
        "lat": (scale * lat).assign_attrs(units=units),
        "lon": (scale * lon).assign_attrs(units=units),
    }
    truth = xr.Dataset({"a": lat + 15 * (x - y)}, coords)
    if grid != "curvilinear":
        order = np.random.default_rng(0).permutation(2000)
        truth = truth.stack(ncol=["j", "i"], create_index=False).isel(ncol=order).chunk(ncol=700)
    shown = mesh(drawn(truth + 1, truth, weights="none")[1][0].axes[0])
    assert abs(shown - (shown.x + shown.y)).max() < 2
    inside = abs(shown.x) / 30 + abs(shown.y - 40) / 20
    assert shown.notnull().where(inside < 0.97, True).all()
    assert shown.isnull().where(inside > 1.1, True).all()


def test_a_lazy_latitude_that_the_model_takes_too(drawn, tmp_path):
    places = {name: 30 * field(ncol=70, seed=len(name)) for name in ("lat", "longitude")}
    xr.Dataset({"a": field(ncol=70), "b": field(ncol=70)}, places).to_netcdf(tmp_path / "in.nc")
    with fd.open_archive(tmp_path / "in.nc") as data:
        out = fd.Parameterization(mlp(2, 1), fd.Concat("a", "lat"), fd.Concat("b"))(data)
        table, figures = drawn(out, data, weights="none")
        assert table.bias.item() == pytest.approx(float((out.b - data.b).mean()), 1e-5)
    assert len(figures) == 4


def test_a_grid_in_metres_and_one_with_no_grid(drawn):
    coords = {dim: (dim, 1e3 * np.arange(n), {"units": "m"}) for dim, n in (("y", 4), ("x", 5))}
    truth = field(time=3, y=4, x=5).assign_coords(coords).rename("q")
    _, (means, _, _) = drawn(2 * truth, truth)
    assert (means.axes[0].get_xlabel(), means.axes[0].get_ylabel()) == ("x (m)", "y (m)")
    np.testing.assert_allclose(mesh(means.axes[1]), 2 * truth.mean("time"), atol=1e-6)
    truth = field(sample=50, k=3).expand_dims(lat=[9.0], lon=[336.0])  # one column has no map
    _, (profiles, _) = drawn(2 * truth, truth)
    assert profiles.axes[0].get_ylabel() == "k (index)"


def test_forecasts_are_drawn_by_lead_time(drawn):
    dates, leads = xr.date_range("2000", periods=6), np.arange(3) * np.timedelta64(1, "D")
    truth = field(time=6, x=9).assign_coords(time=dates).rename("a")
    valid = xr.DataArray(dates[:4], dims="start") + xr.DataArray(leads, dims="time")
    forecast = truth.rename(time="valid_time").sel(valid_time=valid)
    forecast = forecast + xr.DataArray(np.outer([0, 2], range(3)), dims=["member", "time"])
    table, (profiles, _) = drawn(forecast.assign_coords(start=dates[:4], time=leads), truth)
    assert list(table)[-2:] == ["crps", "spread"]
    assert profiles.axes[1].get_xlabel() == "lead time (days)"
    np.testing.assert_allclose(profiles.axes[1].lines[0].get_data(), [range(3)] * 2, atol=1e-6)


@pytest.mark.parametrize(
    ("side", "bad"),
    [("model", np.nan), ("truth", 0)]
    + [
        pytest.param(*x, marks=pytest.mark.slow)
        for x in [("model", np.inf), ("model", 1e30), ("truth", np.nan), ("truth", np.inf)]
    ],
)
def test_a_field_with_nothing_to_show(truth, bad, side, tmp_path):
    flat = truth.isel(time=[0], lev=[0, 1], lat=slice(4, 8))
    pair = [xr.full_like(flat, bad), flat][:: 1 if side == "model" else -1]
    with warnings.catch_warnings(action="error"):
        table = fd.report(*pair, tmp_path / "report.html")
    assert not table.r2.item() > 0


def test_names_stay_text_in_a_page_that_needs_nothing_else(truth, tmp_path):
    name = "<script>$\\frac{$ & {{ 7 * 6 }}"
    odd = truth.heating.assign_attrs(units=name, long_name=name).isel(lon=0, drop=True)
    odd = odd.rename(name).rename(lev="<i>$\\lev{$")
    fd.report({f"_{name}": odd + 1}, odd, tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"script", "i", "link"}
    assert page.text.count(name) == 5
    assert len(page.sources) == 2
    for source in page.sources:
        data = base64.b64decode(source.removeprefix("data:image/png;base64,"))
        assert Image.open(io.BytesIO(data)).width > 500


@pytest.mark.parametrize("path", ["truth.nc", "absent/report.html"])
def test_a_bad_path_is_refused_before_any_compute(truth, path, tmp_path, no_compute):
    with pytest.raises(ValueError, match="goes to a .html file"):
        fd.report(truth.chunk(), truth, tmp_path / path)


def test_samples_at_one_place_are_pooled_on_a_map(truth, drawn):
    flat = truth.isel(lev=0, drop=True).stack(sample=["time", "lat", "lon"]).reset_index("sample")
    _, (_, biases, *_) = drawn(flat + flat.time, flat, weights="none")
    found = mesh(biases.axes[0])
    assert found.notnull().mean() > 0.9
    np.testing.assert_allclose(found.fillna(1.5), 1.5)


def test_a_rotated_grid_is_drawn_where_it_lies(truth, drawn):
    data = truth.isel(lev=0, lon=slice(3), drop=True).rename(lat="rlat", lon="rlon")
    data.rlat.attrs["standard_name"] = "grid_latitude"
    data.rlon.attrs["standard_name"] = "grid_longitude"
    lat, lon = (x.variable for x in xr.broadcast(50 + data.rlat / 8, data.rlon / 2))
    data = data.assign_coords(lat=(lat.dims, lat.data), lon=(lon.dims, lon.data))
    _, (means, *_) = drawn(data + 1, data)
    assert 39 < mesh(means.axes[0]).y.min() < mesh(means.axes[0]).y.max() < 61
    moving = data.assign_coords(lat=data.lat + xr.DataArray(range(4), dims="time"))
    _, (means, *_) = drawn(moving + 1, moving)
    assert means.axes[0].get_ylabel() == "rlat"


def test_a_hopeless_model_is_marked_at_the_end_of_the_r2_axis(truth, drawn):
    _, (profiles, *_) = drawn({"good": truth + 0.1, "hopeless": truth + 100}, truth)
    ax = profiles.axes[3]
    assert ax.get_xlim()[0] == -1
    assert [np.isfinite(x.get_xdata()).all() for x in ax.lines[2:]] == [False, True]


def test_a_tail_beyond_the_histograms_axis_is_in_its_legend(drawn):
    truth = field(time=500).to_dataset(name="rain")
    _, (histogram,) = drawn({"spiky": truth.where(truth.time > 0, 100)}, truth)
    assert histogram.axes[0].get_xlim()[1] < 20
    assert histogram.axes[0].get_legend().get_texts()[0].get_text().endswith("to 101)")


def test_a_model_that_blew_up_sets_no_scale(truth, drawn):
    _, (profiles, _, biases, *_) = drawn({"good": truth + 0.5, "wild": truth * 1e6}, truth)
    assert [ax.get_xlim()[1] for ax in profiles.axes[:3]] == pytest.approx([105, 0.5, 0.5], 0.1)
    assert biases.axes[0].collections[0].get_clim() == pytest.approx((-0.5, 0.5), 1e-4)


def test_a_pressure_beside_numbered_levels_runs_downwards(truth, drawn):
    truth = truth.drop_vars("lev").assign_coords(p=truth.lev.variable.to_base_variable())
    ax = drawn(truth + 1, truth)[1][0].axes[0]
    assert ax.get_ylabel() == "p (hPa)" and ax.yaxis_inverted()


@pytest.mark.parametrize(
    ("sizes", "coords"),
    [
        ({"lat": 60, "lon": 6}, {"lat": np.arange(60.0), "lon": np.arange(0, 60.0, 10)}),
        ({"station": 3}, {"lat": ("station", [0.0] * 3), "lon": ("station", [190.0, 220, 250])}),
    ],
)
def test_long_cells_and_stations_on_a_line_fill_their_map(drawn, sizes, coords):
    truth = xr.Dataset({"u": field(time=2, **sizes)}, coords)
    found = mesh(drawn(truth + 1, truth, weights="none")[1][0].axes[0])
    assert found.notnull().all() and np.ptp(found.y.values) > 1


def test_zonal_means_are_scored_by_latitude(drawn):
    truth = xr.Dataset({"u": field(time=20, lat=12)}, {"lat": np.linspace(-55, 55, 12)})
    assert drawn(truth + 1, truth)[1][0].axes[0].get_xlabel() == "latitude (°N)"


def test_latitudes_that_are_all_missing_give_no_map(drawn):
    places = {"lat": ("station", [np.nan] * 3), "lon": ("station", [1.0, 2, 3])}
    truth = xr.Dataset({"u": field(time=2, station=3)}, places)
    assert len(drawn(truth + 1, truth, weights="none")[1]) == 1
