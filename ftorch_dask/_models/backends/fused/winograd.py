"""Winograd's F(2, 3) and F(2, 5), which convolve two rows or levels at once in fewer products.

Unlike his larger forms, these compute a result from its own three or five inputs alone, so no
value, and no NaN, reaches further than it does in the saved model. An infinity may become NaN.
"""

import numpy as np

# The evaluation points besides infinity, by the kernel's length. These round least of those tried.
_POINTS = {3: (0, 1, -1), 5: (0, 1, -1, 0.5, -2)}
_LEAST_DENSITY = 24  # products for each channel read or written, below which mixing costs too much


def suit(weights: np.ndarray) -> bool:
    """Whether a layer should use them, along the axis that follows its outputs and inputs.

    A kernel with a tap near 0, as a causal one has, would feel the rounding of what it ignores.
    """
    sizes = abs(weights).reshape(*weights.shape[:3], -1).sum(3)
    taps = np.concatenate([sizes.sum(0), sizes.sum(1)])  # of each input, and of each output
    dense = weights[:, :, 0].size >= _LEAST_DENSITY * sum(weights.shape[:2])
    return dense and taps.shape[1] in _POINTS and (100 * taps.min(1) >= taps.max(1)).all()


def matrices(length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give the three transforms: of the inputs, the kernel, and the products.

    Both results take the second product once, so that one can have the bias.
    """
    points = _POINTS[length]
    others = [np.poly([q for q in points if q != p]) for p in points]
    mixing = [*(np.append(each[::-1], 0) for each in others), np.poly(points)[::-1]]
    pairs = zip(points, others, strict=True)
    spread = [p ** np.arange(length) / np.polyval(x, p) for p, x in pairs]
    unmixing = [[*[1] * length, 0], [*points, 1]]
    return np.array(mixing), np.array([*spread, np.eye(length)[-1]]), np.array(unmixing)
