"""Microseconds for one call from Fortran: generated source, libtorch, matmul and OpenBLAS.

python benchmarks/online.py [FOLDER]

It needs gcc, g++, gfortran and OpenBLAS. Building takes about a minute. With a FOLDER, the programs
are kept there, and a second run only times them. Every contender takes float64 slices of CAM's
arrays, scales them, runs on one thread, and is checked against the generated source.
"""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "examples"))
TORCH = Path(torch.__file__).parent


class Recurrent(nn.Module):
    """An LSTM down and up the 30 levels, with YOG's inputs and outputs."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 64, batch_first=True, bidirectional=True)
        self.head = nn.Linear(128, 5)

    def forward(self, x):
        hidden, _ = self.lstm(x[:, :60].reshape(-1, 2, 30).transpose(1, 2))
        return self.head(hidden).flatten(1)[:, :148]


def wide():
    widths = itertools.pairwise([61, 800, 800, 800, 800, 148])
    return nn.Sequential(*[x for a, b in widths for x in (nn.Linear(a, b), nn.ReLU())][:-1])


NETWORKS = {"YOG": lambda: None, "LSTM": Recurrent, "wide": wide}


def shell(command, folder):
    start = time.perf_counter()
    subprocess.run(command.split(), cwd=folder, check=True)
    return time.perf_counter() - start


def build(root):
    import published

    headers = f"-std=c++20 -I{TORCH}/include"
    shell(f"g++ -O2 {headers} -c {HERE}/online_libtorch.cpp", root)
    libraries = f"-L{TORCH}/lib -Wl,-rpath,{TORCH}/lib -ltorch_cpu -lc10 -lstdc++"
    for name, network in NETWORKS.items():
        torch.manual_seed(0)
        param, folder = published.yog(network()), root / name
        param.to_fortran(folder, "scheme")
        param.to_torchscript(folder / "scheme.pt")
        write_numbers(published, folder)
        seconds = shell("gcc -O2 -c scheme_kernel.c", folder)
        size = (folder / "scheme_kernel.c").stat().st_size / 1e6
        print(f"{name}: {size:.1f} MB of C, compiled in {seconds:.1f} s", flush=True)
        sources = f"scheme.f90 {HERE}/online_host.f90 scheme_kernel.o ../online_libtorch.o"
        # OpenBLAS comes first, since libtorch has an sgemm of its own.
        for program, flags in ("usual", "-O2"), ("native", "-O3 -march=native"):
            shell(f"gfortran {flags} {sources} -lopenblas {libraries} -o {program}", folder)


def write_numbers(published, folder):
    """Write real profiles, and YOG's scaling and weights, for the versions in plain Fortran."""
    profiles, file = (
        published.yog_profiles()[0],
        published.open_file("yog/NN_weights_YOG_convection.nc"),
    )
    arrays = [
        profiles[name].squeeze().transpose("lev", ...).values[:, :128].astype("f8") for name in "Tq"
    ]
    arrays += [file[f"{x}scale_{y}"].values.astype("f8") for x in "fo" for y in ("mean", "stnd")]
    arrays += [file[f"{kind}{i}"].values.astype("f4") for i in range(1, 6) for kind in "wb"]
    (folder / "numbers").write_bytes(b"".join(x.tobytes() for x in arrays))


def main(root):
    if not (root / "wide/native").exists():
        build(root)
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    # An old OpenBLAS takes a new processor for a very old one.
    core = {"AVX512": "SkylakeX", "AVX2": "Haswell"}.get(torch.backends.cpu.get_cpu_capability())
    env = threads | ({"OPENBLAS_CORETYPE": core} if core else {}) | os.environ
    for name, program in ("YOG", "usual"), ("YOG", "native"), ("LSTM", "usual"), ("wide", "usual"):
        flags = "-O2" if program == "usual" else "-O3 -march=native"
        print(f"\n{name}, with the C at -O2 and the Fortran at {flags}", flush=True)
        contenders = "4" if name == "YOG" else "2"
        subprocess.run([f"./{program}", contenders], cwd=root / name, env=env, check=True)


if __name__ == "__main__":
    root = Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp()).resolve()
    root.mkdir(exist_ok=True)
    try:
        main(root)
    finally:
        if not sys.argv[1:]:
            shutil.rmtree(root)
