"""Generated source is compiled and called from Fortran, and must give the offline bits."""

import configparser
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from fortran_host import BUILDS, build, compare, needs_compilers, same_as_offline, shell
from models.backends.fused.test_hard_rows import CASES, FUNCTIONS, hard_rows
from support import Lambda, field, mlp
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Var
from ftorch_dask._cli.arguments import main

QUICK = ("-O0 -DFTORCH_DASK_VECTOR_BYTES=0", BUILDS["debug"][1])
SMALL = fd.Parameterization(
    mlp(4, 20, 4, activation=nn.Tanh),
    fd.Concat(
        Var("T", "lev", mean=250, std=20, units="K", attrs={"standard_name": "air_temperature"}),
        Var("ps", units="Pa", training_range=(0, 1), attrs={"standard_name": "surface_pressure"}),
    ),
    fd.Concat(
        Var("heating", "lev", units="K s-1", attrs={"standard_name": "tendency"}),
        Var("rain", units="m s-1", attrs={"standard_name": "rain_rate"}),
    ),
    coords={"lev": [200, 500, 850]},
    missing="raise",
)


def columns(dtype="float64", total=1000, **dims):
    """Random variables, each with these lengths of core dims."""
    pairs = enumerate(dims.items())
    return xr.Dataset({name: field(dtype, i, ncol=total, **x) for i, (name, x) in pairs})


@needs_compilers
@pytest.mark.parametrize(
    ("missing", "dtype", "flags"),
    [("skip", "float64", ["debug", "native"]), ("fill", "float32", [QUICK])],
)
def test_all_of_a_spec_reaches_fortran(missing, dtype, flags, tmp_path):
    inputs = fd.Concat(
        Var("T", "lev", mean=[1, 2, 3], std=0.3, levels=slice(1, 6, 2), training_range=(-3, 3)),
        Var("gas", ("band", "lev"), transform=torch.exp, clip=(None, 4)),
        Var("ps", units="hPa"),
        fd.Derived(
            "load",
            lambda gas, ps: gas.sum(1) * ps[:, None],
            [Var("gas", ("lev", "band")), Var("ps", units="kPa")],
            "band",
            training_range=([-0.5, -1], 2),
        ),
    )
    made = fd.Concat(
        Var("heating", "lev", std=1e-5, levels=slice(2, None)),
        Var("flux", ("band", "lev"), transform=torch.tanh, dtype="float64"),
        Var("rain", clip=(0, None)),
    )
    limit = ["heating", Var("most", "lev")]
    outputs = [made, fd.Derived("heating", torch.minimum, limit, "lev")]
    net = mlp(20, 29, 40, 20, activation=nn.GELU)
    param = fd.Parameterization(net, inputs, outputs, sizes={"lev": 7, "band": 2}, missing=missing)
    data = columns(dtype, T={"lev": 7}, gas={"band": 2, "lev": 7}, ps={}, most={"lev": 7})
    data["ps"].attrs["units"] = "hPa"
    data["T"][3, 0] = data["T"][4, 1] = data["ps"][5] = np.nan  # the model does not see the first
    found = same_as_offline(param, data, tmp_path, *flags, ranged=True)
    assert (found.heating == data.most.astype(found.heating.dtype)).any()
    assert found.rain[:6].isnull().values.tolist() == [0, 0, 0, 0, missing == "skip", 1]


class Stochastic(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 14), nn.Dropout(0.3), nn.Linear(14, 5))

    def forward(self, x):
        coarse = torch.rand(3, x.size(0), 2, dtype=x.dtype).sum([0, 2])[:, None]
        y = self.net(x)
        return y * torch.empty_like(y).normal_(1.0, 0.1) + coarse + torch.randn_like(y)


@needs_compilers
@pytest.mark.parametrize(
    ("dtype", "flags"),
    [
        (torch.float32, ["usual"]),
        pytest.param(torch.float64, ["debug", "avx2", "plain"], marks=pytest.mark.slow),
    ],
)
def test_draws_follow_the_seed_the_step_and_the_column(dtype, flags, tmp_path):
    inputs = fd.Concat(Var("x", "lev"), fd.Noise("z", "k"))
    how = {"sizes": {"lev": 5, "k": 3}, "keep_dropout": True}
    param = fd.Parameterization(Stochastic().to(dtype), inputs, Var("y", "lev"), **how)
    same_as_offline(param, columns(x={"lev": 5}), tmp_path, *flags, seeded=True)


_MISUSE = """
program host
  use, intrinsic :: ieee_arithmetic
  use scheme
  implicit none
  real(8) :: t(20, 3), ps(20), heating(20, 3), rain(20), turned(3, 40), other(3, 40), same(20)
  type(ieee_round_type) :: rounding
  logical :: outside(20), raised(size(ieee_all)), gradual
  character(200) :: errmsg
  integer :: errflg

  call random_number(t)
  call random_number(ps)
  call scheme_run(t, ps, heating, rain, errmsg, errflg)
  turned(3:1:-1, 40:2:-2) = transpose(t)
  call ieee_set_rounding_mode(ieee_up)
  call ieee_set_underflow_mode(.false.)
  call ieee_set_flag(ieee_all, .false.)
  call scheme_run(transpose(turned(3:1:-1, 40:2:-2)), ps, heating, other(2, ::2), errmsg, errflg)
  call ieee_get_flag(ieee_all, raised)
  call ieee_get_rounding_mode(rounding)
  call ieee_get_underflow_mode(gradual)
  same = other(2, ::2)
  print "(4l1)", maxval(abs(same - rain)) <= 0, rounding == ieee_up, .not. gradual, &
    .not. any(raised)

  call scheme_run(t(:, :2), ps, heating, rain, errmsg, errflg)
  print "(i0, 1x, a)", errflg, trim(errmsg)
  call scheme_run(t, ps, heating, rain(:19), errmsg, errflg)
  print "(i0, 1x, a)", errflg, trim(errmsg)
  call scheme_run(t, ps, heating, rain, errmsg, errflg, outside(2:))
  print "(i0, 1x, a)", errflg, trim(errmsg)
  t(19, 2) = ieee_value(0d0, ieee_signaling_nan)
  call scheme_run(t, ps, heating, rain, errmsg, errflg)
  print "(i0, 1x, a)", errflg, trim(errmsg)
  call scheme_self_test(errmsg, errflg)
  print "(i0, 1x, a)", errflg, trim(errmsg)
end program
"""


@needs_compilers
def test_any_strides_and_modes_are_taken_and_faults_set_errflg(tmp_path):
    SMALL.to_fortran(tmp_path, "scheme")
    flags = QUICK[0], "-O0 -fcheck=bounds -ffpe-trap=invalid,zero,overflow"
    build(tmp_path, _MISUSE, flags)
    printed = shell("./host", tmp_path).splitlines()
    assert printed[0] == "TTTT"
    for line, shape in zip(printed[1:], ["T(columns,3)", "rain(columns)", "outside(columns)"]):  # noqa: B905
        assert line.startswith(f"1 scheme: the shape must be {shape}")
    assert printed[4:] == ["3 scheme: an input is NaN, and the scheme has missing='raise'", "0 "]

    kernel = tmp_path / "scheme_kernel.c"
    kernel.write_text(kernel.read_text().replace("= fmaf(", "= 1.000001f * fmaf("))
    build(tmp_path, _MISUSE, flags)
    assert shell("./host", tmp_path).splitlines()[-1].startswith("5 scheme: the stored columns")


@needs_compilers
def test_flags_that_would_change_the_bits_stop_the_build(tmp_path):
    SMALL.to_fortran(tmp_path, "scheme")
    for flag in "-ffast-math -Ofast -ffinite-math-only -freciprocal-math -fno-signed-zeros".split():
        with pytest.raises(RuntimeError, match="Fast math would change this scheme's results"):
            shell(f"gcc {flag} {QUICK[0]} {flag} -E scheme_kernel.c -o unused", tmp_path)
    with pytest.raises(RuntimeError, match="Kind -1"):
        shell("gfortran -freal-8-real-4 -c scheme.f90", tmp_path)


@needs_compilers
def test_an_object_from_an_earlier_export_does_not_link(tmp_path):
    scheme(inputs=Var("x", std=2)).to_fortran(tmp_path, "scheme")
    build(tmp_path, "use scheme\nend", QUICK)
    scheme(inputs=Var("x", std=3)).to_fortran(tmp_path, "scheme")
    host = "use scheme\nreal(8) x(1), y(1)\ncharacter m\ncall scheme_run(x, y, m, n)\nend"
    (tmp_path / "host.f90").write_text(host)
    for flags in ("", "-O2 -flto"):  # which drops what the host does not call
        with pytest.raises(RuntimeError, match="scheme_kernel_[0-9a-f]{12}"):
            shell(f"gfortran {flags} scheme.f90 host.f90 scheme_kernel.o", tmp_path)


@pytest.mark.parametrize("export", ["to_fortran", "to_torchscript"])
def test_a_host_is_told_no_units_that_a_call_does_not_convert_to(export, tmp_path):
    later = fd.Derived("z", torch.mul, ["y", Var("p", units="hPa")])
    for given, made in (Var("p"), ["y", later]), (Var("p", attrs={"units": "hPa"}), "y"):
        param = fd.Parameterization(nn.Tanh(), given, made)
        with pytest.raises(ValueError, match="would pass 'p' in 'hPa'"):
            getattr(param, export)(tmp_path / "scheme")


@needs_compilers
def test_one_draw_serves_the_model_and_two_derived_outputs(tmp_path):
    noisy = fd.Derived("noisy", torch.add, ["x", fd.Noise("z")], training_range=(-1, 1))
    made = [fd.Derived(name, torch.mul, ["y", "z"]) for name in "ab"]
    param = fd.Parameterization(nn.Tanh(), noisy, ["y", *made])
    data = columns(total=20, x={})
    same_as_offline(param, data, tmp_path, QUICK, seeded=True, outside=abs(data.x.values) > 1)


@needs_compilers
def test_outside_is_in_the_units_that_a_function_gets(tmp_path):
    double = fd.Derived("double", lambda p: 2 * p, Var("p", units="Pa"), training_range=(0, 200))
    param = scheme(mlp(2, 1), fd.Concat(Var("p", units="hPa"), double))
    p = np.array([0.5, 2])
    param.to_fortran(tmp_path, "scheme")
    compare(tmp_path, [p], [param(xr.Dataset({"p": ("x", p)})).y.values], QUICK, outside=p > 1)


@needs_compilers
def test_any_names_compile_and_any_text_stays_in_its_comment(tmp_path):
    text = 'a */ "b" /* \\\n#error c ??/\n!$omp é & $name\\'
    names = ["T", "t", "end", "size", "errflg", "scheme", "x" * 70, "x" * 71, "2 m", text]
    outputs = fd.Concat(Var("y", text, units=text), "t_2")
    how = {"name": text, "coords": {text: [text, "\\"]}}
    param = fd.Parameterization(mlp(10, 3), fd.Concat(*names), outputs, **how)
    flags = BUILDS["debug"][0] + " -DFTORCH_DASK_VECTOR_BYTES=0", BUILDS["debug"][1] + " -cpp"
    same_as_offline(param, columns(total=20, **{name: {} for name in names}), tmp_path, flags)
    module = (tmp_path / "scheme.f90").read_text()
    found = re.findall(r"target ::[\s&]+(\w+)", module)
    assert found[:7] == ["T", "t_2", "end_2", "size_2", "errflg_2", "scheme_2", "x" * 63]
    assert found[7:9] + found[-1:] == ["x" * 61 + "_2", "x2_m", "t_2_2"]
    assert "t_2(column): input, no units stated. This is 't'" in module


@needs_compilers
def test_a_model_with_no_arithmetic_to_tune_is_exported(tmp_path):
    param = fd.Parameterization(nn.ReLU(), Var("x", mean=0.1, std=3), "y")
    same_as_offline(param, columns(total=20, x={}), tmp_path, QUICK)


def test_the_source_does_not_depend_on_the_calls_before(tmp_path):
    param = scheme(mlp(2, 1), fd.Concat("a", "b"))
    first = [file.read_text() for file in param.to_fortran(tmp_path)]
    fd.clear_cache()
    param(columns(total=5, a={}, b={}), rename={"a": "b", "b": "a"})
    assert [file.read_text() for file in param.to_fortran(tmp_path)] == first


@needs_compilers
def test_an_index_is_looked_up_or_else_sets_errflg(tmp_path):
    net = Lambda(
        lambda x, kind, table: x * table(kind) + x.gather(1, kind[:, None] % 2), nn.Embedding(3, 2)
    )
    inputs = [Var("x", "k"), Var("kind", dtype="int64")]
    param = fd.Parameterization(net, inputs, Var("y", "k"), sizes={"k": 2}, missing="skip")
    data = columns(total=20, x={"k": 2}).assign(kind=("ncol", np.arange(20.0) % 3))
    data["kind"][2] = np.nan
    found = same_as_offline(param, data, tmp_path, "usual")
    for wrong in (3, 0.5):
        given = [data.x.values, data.kind.where(np.arange(20) != 17, wrong).values]
        with pytest.raises(RuntimeError, match="4 scheme: an index"):
            compare(tmp_path, given, [found.y.values], QUICK)


def test_the_comment_gives_units_order_and_state(tmp_path):
    outputs = fd.Concat(Var("warmed", "lev", units="kelvin"), "rain")
    param = SMALL.replace(outputs=outputs, state={"warmed": "T"}, name="My scheme.pt")
    param.to_fortran(tmp_path / "a" / "b")
    module = (tmp_path / "a/b/My_scheme_pt.f90").read_text()
    assert "T(column, lev=3): input, in K." in module
    assert "warmed(column, lev=3): output, in kelvin. Copy it to T for the next step." in module
    assert "The order along lev is from 200 to 850." in module


def test_ccpps_metadata_matches_the_subroutine(tmp_path):
    SMALL.to_fortran(tmp_path, "convect", ccpp=True)
    tables, module = configparser.ConfigParser(), (tmp_path / "convect.f90").read_text()
    tables.read(tmp_path / "convect.meta")
    given = re.search(r"convect_run.html\n  recursive subroutine convect_run\((.*)\)", module)[
        1
    ].split(", ")
    assert [name.strip() for name in tables.sections()[2:]] == given
    assert tables["ccpp-arg-table"]["name"] == "convect_run"
    assert dict(tables[" heating "]) == {
        "standard_name": "tendency",
        "units": "K s-1",
        "dimensions": "(horizontal_loop_extent, vertical_layer_dimension)",
        "type": "real",
        "kind": "kind_phys",
        "intent": "out",
    }
    assert tables[" errflg "]["standard_name"] == "ccpp_error_code"
    assert tables[" outside "]["optional"] == "True"


def labelled(name, units="K", standard_name="air_temperature"):
    return Var(name, units=units, attrs={"standard_name": standard_name})


def scheme(model=None, inputs="x", outputs="y", **others):
    return fd.Parameterization(model or nn.Tanh(), inputs, outputs, **others)


@pytest.mark.parametrize(
    ("param", "options", "match"),
    [
        (scheme(halo={"j": 0}), {}, "has a halo.*to_torchscript"),
        (scheme(Lambda(torch.lgamma)), {}, r"aten\.lgamma.*to_torchscript"),
        (scheme(Lambda(lambda x: x - x.mean())), {}, "mixes the samples"),
        (scheme(inputs=Var("x", "lev"), outputs=Var("y", "lev")), {}, r"\['lev'\].*sizes="),
        (scheme(), {"dtype": "float16"}, "dtype must be one of"),
        *((scheme(), {"name": x}, "cannot name") for x in ("2x", "a\n", "End", "../x", "x" * 41)),
        *((scheme(), {"name": x}, "cannot name") for x in ("kernel_run", "kernel")),
        (scheme(None, labelled("x"), labelled("y", "degC"), state={"y": "x"}), {}, "same units"),
        (scheme(None, Var("x", [*"jk"]), Var("y", [*"kj"]), state={"y": "x"}), {}, "order of dims"),
        (scheme(Lambda(torch.rand_like)), {"draw_dims": ("time", "x")}, "itself uses"),
        (scheme(), {"ccpp": True}, "standard name for 'x'"),
        (scheme(None, labelled("x", "K\n[ a ]")), {"ccpp": True}, "units"),
        (scheme(None, labelled("x"), labelled("y")), {"ccpp": True}, "repeated"),
    ],
)
def test_what_cannot_be_source_is_refused_and_nothing_is_written(param, options, match, tmp_path):
    with pytest.raises(ValueError, match=match):
        param.to_fortran(tmp_path / "scheme", **options)
    assert not list(tmp_path.iterdir())


def test_the_command_writes_what_python_does(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    SMALL.save("small.pt")
    fd.load("small.pt").to_fortran("python", "convect", dtype="float32", ccpp=True)
    assert main("export small.pt -o command --name convect --dtype float32 --ccpp".split()) == 0
    assert "convect.f90" in capsys.readouterr().out
    ours, theirs = (
        {x.name: x.read_text() for x in Path(y).iterdir()} for y in ("python", "command")
    )
    assert ours == theirs and len(ours) == 4

    scheme(inputs=Var("x", "lev"), outputs=Var("y", "lev")).save("any.pt")
    assert main("export any.pt -o any".split()) == 1
    assert "--sizes DIM=N" in capsys.readouterr().err
    assert main("export any.pt -o any --sizes lev=7".split()) == 0
    assert "x(column, lev=7)" in Path("any/Tanh.f90").read_text()


def every_function(x):
    found = []
    for name in sorted(name for name in FUNCTIONS if "backward" not in name):
        cases = CASES.get(name) or getattr(torch.ops.aten, name)
        # Torch's own makes NaN of infinity, and a model that showed that would not be fused.
        given = x.nan_to_num(0, 0, 0) if name == "gelu" else x
        for function in cases if isinstance(cases, list) else [cases]:
            if function.__name__ != "gradient":  # which no scheme takes
                found.append(function(given.clone()).to(x.dtype).reshape(len(x), -1))
    return torch.cat(found, 1)


@needs_compilers
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_elementwise_function_has_its_bits_in_every_form(dtype, tmp_path):
    param = fd.Parameterization(
        Lambda(every_function), Var("x", "lev"), Var("y", "k"), sizes={"lev": 12}
    )
    rows = np.concatenate(
        [hard_rows(dtype), np.resize([np.nan, np.inf, -0.0, 1, -np.inf], (5, 12))], dtype=dtype
    )
    flags = [(f"-O0 -DFTORCH_DASK_VECTOR_BYTES={n}", "-O0") for n in (64, 32, 0)]
    same_as_offline(param, xr.Dataset({"x": (("ncol", "lev"), rows)}), tmp_path, *flags)


def repeated(data, dim):
    """Make 1,000 columns from fewer, in float64."""
    data = data.rename({dim: "ncol"}).isel(ncol=np.arange(1000) % data.sizes[dim])
    return data.drop_vars(list(data.coords)).astype("float64")


@needs_compilers
@pytest.mark.slow
def test_yog(published_data, tmp_path):
    import published

    data = repeated(published.yog_profiles()[0].squeeze(), "time")
    data["distance"] = "ncol", np.linspace(0, 8e6, 1000)
    same_as_offline(published.yog(), data, tmp_path, *BUILDS)


@needs_compilers
@pytest.mark.slow
def test_cgdrag(published_data, tmp_path):
    import published

    data = columns(u={"lev": 40}, ps={}, lat={})
    data = data.assign(u=20 * data.u, ps=1e5 + 1e3 * data.ps)
    same_as_offline(published.cgdrag(), data, tmp_path, "debug", "native")


@needs_compilers
@pytest.mark.slow
def test_climsims_recurrent_model_with_its_memory(published_data, tmp_path):
    from test_published import climsim_arguments

    file = published_data / "climsim-rnn/v4_rnn-memory_wrapper_constrained_huber.pt"
    inputs = [Var("x", ("lev", "profile")), Var("surface", "scalar"), Var("h", ("lev", "slot"))]
    outputs = fd.Concat(Var("y", "k"), Var("h_new", ("lev", "slot")))
    sizes = {"lev": 60, "profile": 15, "scalar": 19, "slot": 16}
    param = fd.Parameterization(file, inputs, outputs, sizes=sizes, state={"h_new": "h"})
    data = repeated(climsim_arguments(published_data / "climsim", 15), "ncol")
    data["h"] = field("float64", ncol=1000, lev=60, slot=16)
    same_as_offline(param, data, tmp_path, "native", seeded=True)
    same_as_offline(param, data.isel(ncol=slice(16)), tmp_path, "debug", seeded=True)


@needs_compilers
@pytest.mark.slow
def test_wide_convolutions(tmp_path):
    net = nn.Sequential(nn.Conv1d(3, 48, 1), nn.SiLU(), nn.Conv1d(48, 48, 3, padding=1))
    variables = Var("x", ("field", "lev")), Var("y", ("k", "lev"))
    param = fd.Parameterization(net.eval(), *variables, sizes={"field": 3, "lev": 7})
    same_as_offline(param, columns(x={"field": 3, "lev": 7}), tmp_path, "debug", "native")


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Conv1d(3, 16, 3, padding=1), nn.Linear(16, 2)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)

    def forward(self, x):
        return self.head(self.layer(self.embed(x).transpose(1, 2)))


@needs_compilers
@pytest.mark.slow
def test_a_transformer(tmp_path):
    variables = Var("x", ("field", "lev")), Var("y", ("lev", "k"))
    param = fd.Parameterization(Transformer().eval(), *variables, sizes={"field": 3, "lev": 14})
    data = columns(x={"field": 3, "lev": 14})
    same_as_offline(param, data, tmp_path, "debug", "native", "avx2")


@needs_compilers
def test_a_variable_is_a_feature_and_an_index_and_no_flag_keeps_state(tmp_path):
    pick = fd.Derived(
        "z", lambda y, k: y.gather(1, k.long()[:, None])[:, 0], ["y", Var("k", dtype="int64")]
    )
    param = fd.Parameterization(
        mlp(1, 3), fd.Concat(Var("k", mean=2, std=3)), [Var("y", "lev"), pick]
    )
    data = xr.Dataset({"k": ("ncol", np.arange(1000.0) % 3)})
    same_as_offline(param, data, tmp_path, (QUICK[0], "-O0 -fno-automatic"))
