"""YOG's linear response to temperature and water, over real profiles, and its eigenvalues.

The network gives fluxes and rates. Tendencies are linear in those, with the layers' masses and
latent heats that the authors' Fortran used. This leaves out the limits that it puts on the fluxes,
and takes a change of static energy for one of temperature.
"""

import matplotlib.pyplot as plt
import numpy as np
import published
from distributed import Client
from matplotlib.colors import SymLogNorm

STEP, DAY = 1200, 86400  # seconds


def tendencies(parts):
    """Give the rates of T and q, from the network's outputs as arrays with the level first."""
    fortran = published.open_file("yog/NN_test_output.nc")

    def ratio(a, b):
        return np.nanmedian(np.ma.masked_invalid(np.ma.divide(a, b)).filled(np.nan), 0)[:, None]

    heat_flux = np.pad(fortran.T_FLX_ADV.values, [(0, 0), (0, 1)])
    mass = ratio(-STEP * np.diff(heat_flux), fortran.DT_ADV.values)  # kg m-2
    condensation = -ratio(fortran.DT_AUTO.values, fortran.DQ_AUTO.values)  # K, for 1 kg kg-1
    sublimation = -ratio(fortran.T_FLX_SED.values, fortran.Q_FLX_SED.values)

    def convergence(flux):  # nothing crosses the top, nor the surface where a flux starts above it
        return -np.diff(np.pad(flux, [(30 - len(flux), 1), (0, 0)]), axis=0) / mass

    rain, ice = parts["autoconversion"], convergence(parts["sedimentation"])
    heating = parts["heating"] + convergence(parts["t_flux"]) - condensation * rain
    return heating - sublimation * ice, convergence(parts["q_flux"]) + rain + ice


def main():
    convection = published.yog()
    profiles, names = (
        published.yog_profiles()[0],
        [var.name for var in convection.outputs.variables],
    )
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None):
        blocks = convection.jacobian(profiles.chunk(time=25), of=names, wrt=["T", "q"])
        blocks = blocks.mean("time").compute()
    by_both = {x: np.hstack([blocks[f"{x}_by_T"], blocks[f"{x}_by_q"]]) for x in names}
    response = DAY * np.vstack(tendencies(by_both))
    rates = np.linalg.eigvals(response)
    leading = ", ".join(f"{x:.3g}" for x in sorted(rates, key=lambda x: -x.real)[:4])
    print(f"Leading eigenvalues, for each day: {leading}")

    # Show water as the warming that its condensation would give.
    unit = np.r_[np.ones(30), np.full(30, 1 / 2500)]
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.6), layout="constrained")
    shown = response * unit / unit[:, None]
    colours = {"cmap": "RdBu_r", "norm": SymLogNorm(0.1, vmin=-100, vmax=100)}
    image = left.imshow(shown, origin="lower", **colours)
    figure.colorbar(image, label="1/day, with 0.4 g/kg of water as 1 K", extend="both")
    for ticks, line in ((left.set_xticks, left.axvline), (left.set_yticks, left.axhline)):
        ticks([0, 15, 30, 45], ["T, surface", "T, level 15", "q, surface", "q, level 15"])
        line(29.5, color="black", linewidth=0.8)
    left.set(title="Response matrix", xlabel="what is changed", ylabel="what responds")
    right.scatter(rates.real, rates.imag, s=14)
    right.axvline(0, color="black", linewidth=0.8)
    right.set_xscale("symlog")
    right.set(title="Eigenvalues", xlabel="growth rate, 1/day", ylabel="frequency, radians a day")
    figure.savefig("yog_response.png")
    print("Saved yog_response.png")


if __name__ == "__main__":
    main()
