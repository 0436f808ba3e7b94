"""The spread of a stochastic scheme: 16 members of the published ClimSim LSTM, from one seed."""

import climsim
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import LogNorm


def main():
    data, lstm = climsim.open_steps(), climsim.lstm()
    heating = 86400 * lstm(data, seed=0, members=16).ptend_t.compute()
    again = 86400 * lstm(data.chunk(ncol=100), seed=0, members=2).ptend_t
    print(
        f"Other chunks change the first members by {float(abs(again - heating).max()):g} K a day."
    )

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained", sharey=True)
    spread = np.sqrt(climsim.zonal_mean(heating.var("member", ddof=1), data))
    colours = {"norm": LogNorm(), "cbar_kwargs": {"label": "K a day"}}
    spread.plot(ax=left, y="lev", yscale="log", yincrease=False, **colours)
    left.set(title="Spread of the heating", ylabel="pressure, hPa")
    column = heating.isel(time=0, ncol=0)
    right.plot((column - column.mean("member")).T, column.lev, color="C0", linewidth=0.6)
    right.set_xscale("symlog", linthresh=1e-3)
    right.set(title="Members less their mean, in one column", xlabel="heating, K a day")
    figure.savefig("climsim_ensemble.png")
    print("Saved climsim_ensemble.png")


if __name__ == "__main__":
    main()
