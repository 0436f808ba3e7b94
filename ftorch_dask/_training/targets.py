"""A spec's outputs, as inputs to be read from training data."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ftorch_dask._spec.variables import Var
from ftorch_dask._trials.compare import attempt
from ftorch_dask._trials.dummy import unobserved
from ftorch_dask._trials.functions import examples


def target(output: Var) -> Var:
    """Return the input that packs to what the model should give for an output."""
    if output.transform is not None and output.inverse is None:
        raise ValueError(
            f"The output {output.name!r} has a transform, so training needs its inverse=, which "
            "takes the data back to what the model gives."
        )
    # Whole numbers are for a loss that takes classes.
    plain = not (output.scaled or output.transform is not None)
    dtype = (
        output.dtype if plain and output.dtype is not None and output.dtype.kind in "iu" else None
    )
    units = output.units or output.attrs.get("units")
    return output.changed(
        transform=output.inverse, inverse=None, clip=None, dtype=dtype, units=units, mask=None
    )


def require_inverse(output: Var, sizes: Mapping[str, int]) -> None:
    """Refuse an `inverse` that undoes the transform on neither ordinary nor tiny dummy values."""
    transform, inverse = output.transform, output.inverse
    if transform is None or inverse is None:
        return
    verdicts = []
    with unobserved():
        for given in examples([(output.shape(sizes), None)], 5):
            for x in attempt(lambda xs: [transform(inverse(*xs))], given, draws=False) or ():
                if x.shape == given[0].shape and (finite := x.isfinite()).any():
                    verdicts.append(torch.isclose(x.double(), given[0], 1e-4, 0)[finite].any())
    # On large values an error of 1, as log for log1p gives, would pass for rounding.
    if verdicts and not (verdicts[0] or verdicts[-1]):
        raise ValueError(f"The inverse of {output.name!r} does not undo its transform.")
