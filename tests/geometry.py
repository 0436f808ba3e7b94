"""Grids on the sphere, in closed form, and fields on them.

Each grid is a smooth map from indices to the sphere that holds past its ends too. So a halo's right
values come from geometry, and from no table of indices.
"""

import functools

import numpy as np
import torch
import xarray as xr
from torch import nn

import ftorch_dask as fd

OFFSETS = {"T": (0, 0), "U": (0, 0.5), "V": (0.5, 0), "F": (0.5, 0.5)}


def tripolar(pivot, rows, columns):
    """Elliptic coordinates, whose innermost ellipse is the fold, seen from the south pole."""
    top, first = (rows - 1, 0) if pivot == "fold-T" else (rows - 0.5, -0.5)

    def place(j, i):
        z = 0.4 * np.cosh((top - j) * 2 / rows + 2j * np.pi * (i - first) / columns)
        return np.stack([2 * z.real, 2 * z.imag, 1 - abs(z) ** 2]) / (1 + abs(z) ** 2)

    return place


def latitudes(rows, on_poles, j):
    return -90 + 180 * (j / (rows - 1) if on_poles else (j + 0.5) / rows)


def globe(rows, columns, on_poles):
    def place(j, i):
        lat, lon = np.radians(latitudes(rows, on_poles, j)), 2 * np.pi * i / columns
        return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])

    # A row shrinks to a point at a pole, and then runs backwards. Its unit vector goes straight on.
    place.width = lambda j: np.cos(np.radians(latitudes(rows, on_poles, j)))
    return place


def scalar(p):
    return 280 + 10 * np.sin(2 * p[0] + 0.3) + 7 * p[1] * (1 + p[2]) + 5 * p[2]


def wind(p):
    return np.cross([3, -5, 8], p, axis=0) + 4 * p[[1, 2, 0]] ** 2


def values(place, name, at, j, i):
    """A scalar, or for "u" and "v" the wind along the grid's own axes, over rows and columns."""
    j, i = np.meshgrid(np.add(j, OFFSETS[at][0]), np.add(i, OFFSETS[at][1]), indexing="ij")
    if name not in ("u", "v"):
        return scalar(place(j, i))
    if name == "u" and hasattr(place, "width"):
        lon = np.arctan2(*(place(j, i)[1::-1] * np.sign(place.width(j))))
        return (wind(place(j, i))[:2] * [-np.sin(lon), np.cos(lon)]).sum(0)
    dj, di = (0, 1e-4) if name == "u" else (1e-4, 0)
    return (wind(place(j, i)) * (place(j + dj, i + di) - place(j - dj, i - di))).sum(0) / 2e-4


def with_positions(data, place, y="y", x="x"):
    p = place(*np.meshgrid(range(data.sizes[y]), range(data.sizes[x]), indexing="ij"))
    lat, lon = np.degrees(np.arcsin(p[2])), np.degrees(np.arctan2(p[1], p[0]))
    return data.assign_coords(geolat=((y, x), lat), geolon=((y, x), lon))


X, Y, Z = np.eye(3)
# Each tile's outward normal, and the directions of its x and y. The third is on the north pole.
FV3 = [(X, Y, Z), (Y, -X, Z), (Z, -X, -Y), (-X, -Z, -Y), (-Y, -Z, X), (-Z, Y, X)]


def cube(frames, n, halo=0):
    """Give (face, [scalar, u, v], y, x). A halo is bent over the edges; its corners are NaN."""
    b, a = np.meshgrid(*[(2 * np.arange(-halo, n + halo) + 1) / n - 1] * 2, indexing="ij")
    found = []
    for normal, ex, ey in (np.reshape(frame, (3, 3, 1, 1)) for frame in frames):
        depth = np.maximum(abs(a), abs(b)).clip(1) - 1
        p = normal * (1 - depth) + a.clip(-1, 1) * ex + b.clip(-1, 1) * ey
        axes = (np.where(abs(c) > 1, -np.sign(c) * normal, e) for c, e in ((a, ex), (b, ey)))
        p = p / np.sqrt((p**2).sum(0))
        found.append([scalar(p), *((wind(p) * axis).sum(0) for axis in axes)])
    return np.where((abs(a) > 1) & (abs(b) > 1), np.nan, found)


def connections(frames):
    """Work out xgcm's table for faces of a cube that lie any way round."""

    def link(face, outward, end):
        for other, (normal, *axes) in enumerate(frames):
            if normal @ outward > 0:
                (axis,) = [k for k in (0, 1) if axes[k] @ frames[face][0]]
                return other, "XY"[axis], bool(axes[axis] @ frames[face][0] == end)
        return None

    return {
        face: {
            name: tuple(link(face, end * e, end) for end in (-1, 1))
            for name, e in zip("XY", axes, strict=True)
        }
        for face, (_, *axes) in enumerate(frames)
    }


@functools.cache
def stencil(channels, outputs, height, width, corners=True):
    """A convolution in float64, with halos of this `height` and `width`, and its Model."""
    torch.manual_seed(0)
    net = (
        nn.Conv2d(channels, outputs, (2 * height + 1, 2 * width + 1)).double().requires_grad_(False)
    )
    if not corners:
        net.weight *= (torch.arange(2 * height + 1) == height)[:, None] | (
            torch.arange(2 * width + 1) == width
        )
    return net, fd.Model(net)


def ocean(pivot="fold-F", rows=12, columns=16, layout="symmetric"):
    """Give u, v and sst as MOM6 or, with one pair of dims, NEMO stores them."""
    place, first = tripolar(pivot, rows, columns), -(layout == "symmetric")
    y, x = ("yh", "yq"), ("xh", "xq")
    if layout == "NEMO":
        y, x = ("y", "y"), ("x", "x")
    data = xr.Dataset()
    for name, at in (("u", "U"), ("v", "V"), ("sst", "T")):
        sy, sx = (int(2 * each) for each in OFFSETS[at])
        found = values(place, name, at, range(first * sy, rows), range(first * sx, columns))
        data[name] = ("time", y[sy], x[sx]), [found, 0.5 * found]
    return with_positions(data, place, y[0], x[0])
