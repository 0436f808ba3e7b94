"""Eddy momentum fluxes from a stencil network, on POP's curvilinear ocean grid with land."""

import matplotlib.pyplot as plt
import numpy as np
import published
from distributed import Client
from matplotlib.colors import LogNorm

CALL = {
    "rename": {"u": "urot", "v": "vrot", "y": "nlat", "x": "nlon"},
    "boundary": {"nlon": "periodic", "nlat": "edge"},
}


def main():
    stress, ocean = published.eddy_stress(), published.pop()
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None):
        out = stress(ocean.chunk(nlat=96, nlon=80), **CALL).compute()
    whole = stress(ocean, tile_size=384, **CALL)
    error = float((abs(out - whole).max() / abs(whole).max()).to_dataarray().max())
    print(f"16 chunks differ from one pass over the whole field by {error:.1e} of its maximum")

    figure, ax = plt.subplots(figsize=(10, 6), layout="constrained")
    size = np.sqrt(out.Txx**2 + out.Tyy**2 + 2 * out.Txy**2)
    label = {"label": "size of the eddy stress (m² s⁻²)"}
    size.plot(ax=ax, norm=LogNorm(1e-6, 1), cmap="magma", cbar_kwargs=label)
    ax.set(facecolor="lightgrey", title="Computed in 16 chunks, whose edges are at the ticks")
    ax.set(xticks=range(80, 320, 80), yticks=range(96, 384, 96))
    figure.savefig("ocean_eddies.png")
    print("Saved ocean_eddies.png")


if __name__ == "__main__":
    main()
