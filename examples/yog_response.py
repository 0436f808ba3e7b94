"""How YOG's autoconversion responds to temperature and water, averaged over real profiles."""

import matplotlib.pyplot as plt
import published
from distributed import Client


def main():
    convection = published.yog()
    profiles = published.yog_profiles()[0].chunk(time=25)
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None):
        by_heat = convection.jacobian(profiles, of="autoconversion", wrt="T").mean("time").compute()
        by_water = (
            convection.jacobian(profiles, of="autoconversion", wrt="q").mean("time").compute()
        )
    figure, axes = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    # Water falls by orders of magnitude with height, so show the response to a relative change.
    percent = profiles.q.mean("time").rename(lev="lev_in").compute() / 100
    panels = {"1 K warmer": by_heat, "1% more water": by_water * percent}
    for ax, (title, response) in zip(axes, panels.items(), strict=True):
        response.plot(ax=ax, x="lev_in", y="lev", cbar_kwargs={"label": "change in autoconversion"})
        ax.set(
            title=title,
            xlabel="level that is changed (0 is the surface)",
            ylabel="level that responds",
        )
    figure.savefig("yog_response.png")
    print("Saved yog_response.png")


if __name__ == "__main__":
    main()
