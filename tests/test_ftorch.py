import numpy as np
import pytest
import torch
from torch import nn

import ftorch_dask as fd
from ftorch_dask import ftorch as ft


def diagonal(values):
    layer = nn.Linear(len(values), len(values), bias=False)
    layer.weight.data = torch.diag(torch.tensor(values, dtype=torch.float32))
    return layer


def wrap(array, **options):
    return ft.torch_tensor_from_array(array, ft.torch_kCPU, **options)


def ramp(n=5):
    return np.arange(n, dtype="float32")


def test_constants_have_ftorchs_values():
    assert (ft.torch_kCPU, ft.torch_kCUDA, ft.torch_kXPU, ft.torch_kMPS) == (0, 1, 12, 13)
    dtypes = ["int8", "int16", "int32", "int64", "float32", "float64"]
    assert [getattr(ft, f"torch_k{name.title()}") for name in dtypes] == [1, 2, 3, 4, 6, 7]
    assert [wrap(np.zeros(2, name)).get_dtype() for name in dtypes] == [1, 2, 3, 4, 6, 7]


@pytest.mark.parametrize(("order", "strides"), [("C", [30, 1, 600]), ("F", [10, 200, 1])])
def test_permutation_counts_from_one_and_copies_nothing(order, strides):
    array = np.ones((10, 20, 30), order=order)
    x = wrap(array, permute_dims=[2, 3, 1])
    assert (x.get_rank(), x.get_shape(), x.get_stride()) == (3, [20, 30, 10], strides)
    assert (x.get_device_type(), x.get_device_index(), x.requires_grad()) == (0, -1, False)
    x.tensor[4, 5, 6] = 7
    assert array[6, 4, 5] == 7
    x.zero()
    assert not array.any()


@pytest.mark.parametrize(
    ("array", "axes", "message"),
    [
        (np.zeros((2, 3)), [1, 1], "each of 1 to 2"),
        (np.zeros((2, 3)), [0, 1], "each of 1 to 2"),
        (np.zeros((2, 4))[:, ::2], None, "contiguous"),
        (np.zeros(()), None, "rank 1 to 5"),
        (np.zeros((1,) * 6), None, "rank 1 to 5"),
        (np.zeros(2, "uint8"), None, "FTorch has no torch.uint8"),
        (np.zeros(2, ">f4"), None, "byte order"),
    ],
)
def test_arrays_that_ftorch_does_not_take(array, axes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wrap(array, permute_dims=axes)


def test_blob_and_deleting():
    array = ramp(6)
    x = ft.torch_tensor_from_blob(
        array.ctypes.data, 2, [2, 3], [1, 2], ft.torch_kFloat32, ft.torch_kCPU
    )
    assert x.tensor.tolist() == [[0, 2, 4], [1, 3, 5]]
    shape = x.get_shape()
    ft.torch_tensor_delete(x)
    ft.torch_tensor_delete([x])
    assert shape == [2, 3] and array.sum() == 15
    for handle, message in ((x, "deleted"), (ft.torch_tensor(), "not been constructed")):
        for name in ("get_rank", "get_shape", "get_dtype", "requires_grad", "zero", "zero_grad"):
            with pytest.raises(RuntimeError, match=message):
                getattr(handle, name)()
    with pytest.raises(ValueError, match="read-only"):
        ft.torch_tensor_from_blob(bytes(8), 1, [2], [1], ft.torch_kFloat32, ft.torch_kCPU)


def forward(module, *arrays):
    outputs = [np.zeros_like(array) for array in arrays]
    model = ft.torch_model_load(module, ft.torch_kCPU)
    ft.torch_model_forward(model, [wrap(x) for x in arrays], [wrap(y) for y in outputs])
    return outputs


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = diagonal([2] * 4), diagonal([3] * 4)

    def forward(self, a, b):
        return self.first(a), self.second(b)


def test_the_numbers_of_ftorchs_examples():
    np.testing.assert_array_equal(forward(diagonal([2] * 5), ramp()), [[0, 2, 4, 6, 8]])
    np.testing.assert_array_equal(
        forward(TwoInputs(), ramp(4), -ramp(4)), [[0, 2, 4, 6], [0, -3, -6, -9]]
    )
    for shape in ((5,), (2, 5), (2, 3, 5)):
        x = np.asfortranarray(ramp(np.prod(shape)).reshape(shape))
        np.testing.assert_array_equal(forward(diagonal(range(5)), x)[0], x * ramp())


def test_gradients_reach_inputs_and_weights_and_spare_the_cache():
    layer, out = diagonal([2] * 5), np.ones(5, "float32")
    model = ft.torch_model_load(layer, ft.torch_kCPU)
    x, y = wrap(ramp(), requires_grad=True), wrap(out)
    ft.torch_model_forward(model, [x], [y], requires_grad=True)
    assert y.requires_grad() and y.tensor.tolist() == [0, 2, 4, 6, 8]
    with pytest.raises(RuntimeError, match="no gradient"):
        ft.torch_tensor_get_gradient(x)
    ft.torch_tensor_backward(y, wrap(np.ones(5, "float32")))
    gradient = ft.torch_tensor_get_gradient(x)
    assert gradient.tensor.tolist() == [2] * 5
    assert model.module.weight.grad.tolist() == [[0, 1, 2, 3, 4]] * 5
    x.zero_grad()
    y.zero()
    assert not gradient.tensor.any() and (out == 1).all()
    model.module.weight.data.zero_()
    np.testing.assert_array_equal(forward(layer, ramp()), [[0, 2, 4, 6, 8]])


def test_a_model_in_training_is_the_handles_own():
    model = ft.torch_model_load(
        nn.BatchNorm1d(3), ft.torch_kCPU, requires_grad=True, is_training=True
    )
    x, y = ramp(6).reshape(2, 3), np.zeros((2, 3), "float32")
    ft.torch_model_forward(model, [wrap(x)], [wrap(y)])
    np.testing.assert_allclose(y, [[-1] * 3, [1] * 3], atol=1e-5)
    assert fd.cache_info().loads == 0
    np.testing.assert_allclose(forward(nn.BatchNorm1d(3), x)[0], x, atol=1e-4)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("shapes", [[(2, 5)], [(5,), (5,)]])
def test_wrong_outputs_are_never_broadcast(shapes, requires_grad):
    model = ft.torch_model_load(diagonal([2] * 5), ft.torch_kCPU)
    outputs = [wrap(np.zeros(shape, "float32")) for shape in shapes]
    with pytest.raises(ValueError, match="output"):
        ft.torch_model_forward(model, [wrap(ramp())], outputs, requires_grad)
