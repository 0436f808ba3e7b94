"""A published LSTM as one file, which the command runs on ClimSim's raw files."""

import subprocess
import sys
from pathlib import Path

import climsim
import matplotlib.pyplot as plt
import xarray as xr


def main():
    climsim.lstm().save("climsim_lstm.fd.pt")  # with relative humidity derived inside it
    command = [Path(sys.executable).with_name("ftorch-dask"), "apply", "climsim_lstm.fd.pt"]
    command += [*climsim.raw_files(), climsim.grid_file(), "--concat-dim", "time"]
    subprocess.run([*command, "--keep", "area", "-o", "climsim_lstm.nc", "--overwrite"], check=True)

    out = xr.load_dataset("climsim_lstm.nc")
    figure, axes = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained", sharey=True)
    panels = {"heating, K a day": out.ptend_t, "moistening, g/kg a day": 1e3 * out.ptend_q0001}
    for ax, (label, rate) in zip(axes, panels.items(), strict=True):
        mean = climsim.zonal_mean(86400 * rate, out)
        mean.plot(ax=ax, y="lev", yincrease=False, robust=True, cbar_kwargs={"label": label})
        ax.set(ylabel="pressure, hPa")
    figure.suptitle("Zonal means from the LSTM")
    figure.savefig("climsim_lstm.png")
    print("Saved climsim_lstm.png")


if __name__ == "__main__":
    main()
