"""A stencil over the Arctic of NEMO's ORCA2 grid: across its fold, and with the seam of "edge"."""

import matplotlib.pyplot as plt
import numpy as np
import published
import torch

import ftorch_dask as fd


def smoother():
    """The mean of the sea within three cells. `wet` is 1 at sea, and is filled with 0 on land."""

    class Mean(torch.nn.Module):
        def forward(self, x):
            sums = torch.nn.functional.avg_pool2d(x, 7, 1)
            return sums[:, 0] / sums[:, 1]

    inputs = fd.Concat("sosstsst", "wet")
    return fd.Parameterization(
        Mean(), inputs, "smooth", halo={"y": 3, "x": 3}, vectors=[], missing="fill"
    )


def unfolded(field, rows=20):
    """Lay the two halves of the last rows face to face, as they lie in the Arctic."""
    values, n = field.values[-rows:], field.sizes["x"]
    return np.concatenate([values[:, 1 : n // 2], values[-2::-1, : n // 2 : -1]])


def main():
    stored = published.open_file("orca2/ctorca.nc").isel(time_counter=0)
    ocean = stored.isel(y=slice(None, -1), x=slice(1, -1))  # without its ghost cells
    ocean["wet"] = ocean.sosstsst * 0 + 1
    smooth, chunks = smoother(), ocean.chunk(y=50, x=60)
    boundaries = {top: {"x": "periodic", "y": (np.nan, top)} for top in ("fold-T", "edge")}
    right, wrong = (smooth(chunks, boundary=x).smooth.compute() for x in boundaries.values())
    findings = smooth.check(ocean, boundary=boundaries["edge"]).findings
    print(*(text for level, text in findings if level == "problem"))
    # The last row lies on the fold, so each of its cells is stored twice.
    gaps = [np.nanmax(abs(x.values[-1, 1:] - x.values[-1, :0:-1])) for x in (right, wrong)]
    print("The two sides of the fold differ by {:.1e} K, and with 'edge' by {:.1e} K".format(*gaps))

    figure, axes = plt.subplots(3, figsize=(8, 9), layout="constrained", sharex=True)
    panels = {'"fold-T"': right, '"edge"': wrong, '"edge" less "fold-T"': wrong - right}
    for ax, (title, field) in zip(axes, panels.items(), strict=True):
        last = ax is axes[-1]
        colours = (
            {"cmap": "RdBu_r", "vmin": -0.03, "vmax": 0.03}
            if last
            else {"vmin": -1.85, "vmax": -1.4}
        )
        image = ax.imshow(
            unfolded(field), extent=(0.5, 89.5, -19.5, 19.5), origin="lower", **colours
        )
        ax.set(title=title, facecolor="lightgrey", ylabel="rows from the fold", xlim=(15, 75))
        figure.colorbar(image, label="K" if last else "smoothed SST (°C)")
    axes[-1].set_xlabel("column")
    figure.savefig("arctic_fold.png")
    print("Saved arctic_fold.png")


if __name__ == "__main__":
    main()
