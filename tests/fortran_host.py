"""Compile an exported scheme into a small Fortran host, and run data through that."""

import shutil
import subprocess

import numpy as np
import pytest

needs_compilers = pytest.mark.skipif(
    not (shutil.which("gcc") and shutil.which("gfortran")), reason="gcc or gfortran is missing"
)
STRICT = "-std=f2008 -Wall -Wextra -Werror -fcheck=all -ffpe-trap=invalid,zero,overflow"
# The flags for C, and those for Fortran.
BUILDS = {
    "debug": ("-O0 -std=c99 -pedantic -Wall -Wextra -Werror", f"-O0 {STRICT}"),
    "usual": ("-O2", "-O2"),
    "native": ("-O3 -march=native", "-O3 -march=native"),
    "avx2": ("-O2 -DFTORCH_DASK_VECTOR_BYTES=32", "-O2"),
    "plain": ("-O2 -march=native -DFTORCH_DASK_VECTOR_BYTES=0", "-O2"),
}
COUNTS = (0, 1, 7, 16, 1000)
SEED, STEP = 5, 12

# For each count, it runs the first so many columns and writes the results. Then four threads run
# all the columns in chunks of 13, and it writes those too.
_HOST = """
program host
  use scheme, only: scheme_run, scheme_self_test
  implicit none
  {declarations}
  integer :: counts({n}) = [{counts}], numbers({total}), errflg, i, a, b
  logical :: beyond({total})
  character(200) :: errmsg

  call scheme_self_test(errmsg, errflg)
  call check()
  numbers = [(i, i = 0, {total} - 1)]
  open (10, file="given", access="stream")
  open (11, file="found", access="stream", status="replace")
  read (10) {inputs}
  do i = 1, size(counts)
    a = 1
    b = counts(i)
    {blanks}
    call scheme_run({arguments})
    call check()
    write (11) {outputs}
  end do
  {blanks}
  !$omp parallel do num_threads(4) private(b, errmsg, errflg)
  do a = 1, {total}, 13
    b = min(a + 12, {total})
    call scheme_run({arguments})
    if (errflg /= 0) print "(i0, 1x, a)", errflg, trim(errmsg)
    if (errflg /= 0) stop 1
  end do
  write (11) {outputs}
contains
  subroutine check()
    if (errflg == 0 .and. errmsg == "") return
    print "(i0, 1x, a)", errflg, trim(errmsg)
    stop 1
  end subroutine
end program
"""


def shell(command, folder):
    done = subprocess.run(command.split(), cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command}\n{done.stdout}{done.stderr}"[:4000])
    return done.stdout


def build(folder, program, flags="usual", c="gcc", fortran="gfortran -fopenmp"):
    """Compile the text of a program with the scheme in a folder, as ./host."""
    for_c, for_fortran = BUILDS.get(flags, flags)
    (folder / "host.f90").write_text(program)
    shell(f"{c} {for_c} -c scheme_kernel.c", folder)
    shell(f"{fortran} {for_fortran} scheme.f90 host.f90 scheme_kernel.o -o host", folder)


def compare(folder, given, wanted, *flags, seeded=False, outside=None, run="./host", **compilers):
    """Check that the scheme in a folder takes the `given` arrays to the bits of those `wanted`."""
    dtype, total = given[0].dtype, len(given[0])
    counts = [n for n in COUNTS if n <= total]
    arrays = {f"x{i}": x for i, x in enumerate([*given, *wanted])}
    inputs, outputs = list(arrays)[: len(given)], list(arrays)[len(given) :]
    arguments = [f"{key}(a:b{', :' * (x.ndim - 1)})" for key, x in arrays.items()]
    arguments += ["errmsg, errflg", *[f"{SEED}, {STEP}, numbers(a:b)"] * seeded]
    if outside is not None:
        arguments.append("outside=beyond(a:b)")
        outputs.append(f"merge(1, 0, beyond) * 1.0_{dtype.itemsize}")
    declarations = (
        f"real({dtype.itemsize}), save :: {key}({', '.join(map(str, x.shape))})"
        for key, x in arrays.items()
    )
    program = _HOST.format(
        declarations="\n".join(declarations),
        n=len(counts),
        counts=", ".join(map(str, counts)),
        total=total,
        inputs=", &\n".join(inputs),
        outputs=", &\n".join(outputs),
        blanks="\n".join(["beyond = .false.", *(f"{x} = 0" for x in outputs[: len(wanted)])]),
        arguments=", &\n".join(arguments),
    )
    (folder / "given").write_bytes(b"".join(x.tobytes("F") for x in given))
    wanted = [x.astype(dtype) for x in (*wanted, outside) if x is not None]
    for each in flags or ["usual"]:
        build(folder, program, each, **compilers)
        shell(run, folder)
        with (folder / "found").open("rb") as file:
            for count in (*counts, total):
                for y in wanted:
                    found = np.fromfile(file, dtype, y.size).reshape(y.shape, order="F")
                    np.testing.assert_array_equal(_bits(found[:count]), _bits(y[:count]), each)
                    assert not found[count:].any()


def _bits(x):
    return np.where(np.isnan(x), np.nan, x).view(f"i{x.itemsize}")


def same_as_offline(param, data, folder, *flags, seeded=False, ranged=False, **options):
    """Export a scheme, and compare it with a call on data whose first dim is "ncol"."""
    given = [x.transpose("ncol", ...).values for x in data.data_vars.values()]
    param.to_fortran(folder, "scheme", dtype=given[0].dtype.name)
    found = param(data.expand_dims(time=[STEP]), seed=SEED if seeded else None).isel(time=0)
    if ranged:
        flagged = param.out_of_range(data).to_dataarray()
        options["outside"] = flagged.any(set(flagged.dims) - {"ncol"}).values
        assert 0 < options["outside"].mean() < 1
    wanted = [
        found[x.name].transpose("ncol", *x.dims).values for x in param._spec.outputs.variables
    ]
    compare(folder, given, wanted, *flags, seeded=seeded, **options)
    return found
