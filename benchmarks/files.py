"""YOG from file to file: the command, beside apply_ufunc and a plain copy. Linux only.

python benchmarks/files.py [--quick]

With --quick there is one round, without apply_ufunc and the times of starting up.

Each contender is a fresh process. It is timed from when its imports are done.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = 30  # of 131,072 columns each. Memory is measured at a tenth of that too.


def prepare(folder, steps):
    import torch
    from workloads import WORKLOADS

    work = WORKLOADS["yog"]
    torch.jit.save(torch.jit.script(work.network()), f"{folder}/network.pt")
    work.parameterization(f"{folder}/network.pt").save(f"{folder}/yog.pt")
    work.data(steps).to_zarr(f"{folder}/in.zarr", zarr_format=2)
    work.data(steps).to_netcdf(f"{folder}/in.nc")


def contender(name, folder, suffix):
    """Do a contender's imports and preparation, and give what is to be timed."""
    import peers
    import xarray as xr
    from workloads import WORKLOADS

    import ftorch_dask as fd
    from ftorch_dask._cli import arguments, commands  # noqa: F401

    work, source, target = WORKLOADS["yog"], f"{folder}/in.{suffix}", f"{folder}/out.{suffix}"

    def read():
        return xr.open_dataset(source, chunks={"time": 1})

    def write(out):
        out = out.drop_encoding()
        out.to_zarr(target, zarr_format=2) if suffix == "zarr" else out.to_netcdf(target)

    def copy():
        """Read the inputs, and write as many bytes of them as the results have."""
        data = read()
        like = {
            x: data["Tq"[i % 2]].isel(lev30=slice(n))
            for i, (x, n) in enumerate(work.outputs.items())
        }
        like = {x: y.rename(lev30=f"lev{y.sizes['lev30']}") for x, y in like.items()}
        write(xr.Dataset(like))

    if name == "kernel":  # on chunks in memory, with the results dropped
        from contender import seconds

        out, steps = (
            fd.load(f"{folder}/yog.pt")(read().head(time=4).persist()),
            read().sizes["time"],
        )
        seconds(out)
        return lambda: seconds(out) * steps / 4
    run = {
        "command": lambda: arguments.main(["apply", f"{folder}/yog.pt", source, "-o", target]),
        "apply_ufunc": lambda: write(
            peers.apply_ufunc(work, read(), f"{folder}/network", 2048, engine="batched")
        ),
        "copy": copy,
    }[name]

    def timed():
        use_memory_once(folder, 3 * Path(folder, "in.nc").stat().st_size)
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return timed


def use_memory_once(folder, size):
    """Write and remove a file as large as the output.

    A virtual machine gives idle memory back to its host. The first contender to fill the page cache
    would pay seconds to get it again, and the next would not.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(size >> 20):
            file.write(bytes(1 << 20))


def in_a_process(folder, suffix, *command):
    """Give a process's last line of output, and its whole time."""
    target, start = Path(folder, f"out.{suffix}"), time.perf_counter()
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    whole = time.perf_counter() - start
    shutil.rmtree(target) if target.is_dir() else target.unlink(missing_ok=True)
    return done.stdout.splitlines()[-1], whole


def measured(name, folder, suffix):
    line = (sys.executable, __file__, name, folder, suffix)
    return json.loads(in_a_process(folder, suffix, *line)[0])


def main(quick):
    names, rounds = ["command", "copy", "kernel", *["apply_ufunc"] * (not quick)], 1 if quick else 3
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as tenth:
        subprocess.run([sys.executable, "-Wignore", __file__, "prepare", folder, tenth], check=True)
        for suffix in ("zarr", "nc"):
            found = {name: [] for name in names}
            for _ in range(rounds):
                for name in names:
                    found[name].append(measured(name, folder, suffix))
            medians = {
                name: [statistics.median(each) for each in zip(*runs, strict=True)]
                for name, runs in found.items()
            }
            for name, (taken, peak) in medians.items():
                print(f"{suffix}, {name}: {taken:.2f} s in {peak / 1e9:.2f} GB")
            bound = medians["kernel"][0] + medians["copy"][0]
            print(f"{suffix}: {medians['command'][0] / bound:.2f} times the kernel plus the copy")
            less, peak = measured("command", tenth, suffix)[1], medians["command"][1]
            print(f"{suffix}: {less / 1e9:.2f} GB on a tenth of the data, and {peak / 1e9:.2f} GB")
        program = Path(sys.executable).with_name("ftorch-dask")
        line = (
            program,
            "apply",
            f"{folder}/yog.pt",
            f"{folder}/in.zarr",
            "-o",
            f"{folder}/out.zarr",
        )
        for more in () if quick else ((), ("--workers", "2")):
            times = [in_a_process(folder, "zarr", *line, *more)[1] for _ in range(rounds)]
            print(f"zarr, with start-up {' '.join(more)}: {statistics.median(times):.1f} s")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["prepare", folder, tenth]:
            prepare(folder, STEPS)
            prepare(tenth, STEPS // 10)
        case [name, folder, suffix]:
            taken = contender(name, folder, suffix)()
            from contender import peak_bytes

            print(json.dumps([taken, peak_bytes()]))
        case flags:
            main("--quick" in flags)
