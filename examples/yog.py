"""The YOG convection network on real profiles, against its authors' Fortran."""

import published
from distributed import Client

import ftorch_dask as fd


def main():
    convection = published.yog()
    profiles, fortran = published.yog_profiles()
    print(convection)
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None):
        out = convection(profiles.chunk(time=10)).compute()
        print(fd.worker_table()[["device", "models_loaded", "samples", "path"]].to_string())
    for name, expected in fortran.items():
        error = float(abs(out[name] - expected).max() / abs(expected).max())
        print(f"{name}: differs from the Fortran by {error:.1e} of its maximum")


if __name__ == "__main__":
    main()
