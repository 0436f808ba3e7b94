"""A stencil over the Arctic of NEMO's ORCA2 grid: across its fold, and with the seam of "edge"."""

import matplotlib.pyplot as plt
import numpy as np
import published
import torch

import ftorch_dask as fd


class Fronts(torch.nn.Module):
    """The slope of the sea's mean within two cells. `wet` is 1 at sea, and is 0 once filled."""

    def forward(self, x):
        sums = torch.nn.functional.avg_pool2d(x, 5, 1)
        mean = sums[:, 0] / sums[:, 1]
        along_x, along_y = (
            mean[:, 1:-1, 2:] - mean[:, 1:-1, :-2],
            mean[:, 2:, 1:-1] - mean[:, :-2, 1:-1],
        )
        return 500 * torch.hypot(along_x, along_y)  # mK a cell


def unfolded(field, rows=20):
    """Lay the two halves of the last rows face to face, as they lie in the Arctic."""
    values, n = field.values[-rows:], field.sizes["x"]
    return np.concatenate([values[:, 1 : n // 2], values[-2::-1, : n // 2 : -1]])


def main():
    stored = published.open_file("orca2/ctorca.nc").isel(time_counter=0)
    ocean = stored.isel(y=slice(None, -1), x=slice(1, -1))  # without its ghost cells
    ocean["wet"] = ocean.sosstsst * 0 + 1
    inputs, halo = fd.Concat("sosstsst", "wet"), {"y": 3, "x": 3}
    fronts = fd.Parameterization(Fronts(), inputs, "slope", halo=halo, vectors=[], missing="fill")
    boundaries = {top: {"x": "periodic", "y": (np.nan, top)} for top in ("fold-T", "edge")}
    right, wrong = (
        fronts(ocean.chunk(y=50, x=60), boundary=x).slope.compute() for x in boundaries.values()
    )
    findings = fronts.check(ocean, boundary=boundaries["edge"]).findings
    print(*(text for level, text in findings if level == "problem"))
    # The last row lies on the fold, so each of its cells is stored twice.
    gaps = [np.nanmax(abs(x.values[-1, 1:] - x.values[-1, :0:-1])) for x in (right, wrong)]
    print(
        "The two sides of the fold differ by {:.1e} mK, and with 'edge' by {:.1f} mK".format(*gaps)
    )

    figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained", sharey=True)
    slopes, change = {"vmin": 0, "vmax": 15}, {"cmap": "RdBu_r", "vmin": -6, "vmax": 6}
    panels = [
        ('"fold-T"', right, slopes),
        ('"edge"', wrong, slopes),
        ("the difference", wrong - right, change),
    ]
    for ax, (title, field, colours) in zip(axes, panels, strict=True):
        image = ax.imshow(
            unfolded(field), extent=(0.5, 89.5, -19.5, 19.5), origin="lower", **colours
        )
        ax.set(title=title, facecolor="lightgrey", xlabel="column", xlim=(23, 75))
        figure.colorbar(image, label="slope of SST (mK a cell)", location="bottom", shrink=0.7)
    axes[0].set_ylabel("rows from the fold")
    figure.savefig("arctic_fold.png")
    print("Saved arctic_fold.png")


if __name__ == "__main__":
    main()
