import ctypes
import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
import xarray as xr

import ftorch_dask as fd

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
DTYPES += " float16 float32 float64 complex64 complex128"


def cube(dtype="float64"):
    return np.arange(30).reshape(2, 3, 5).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES.split())
@pytest.mark.parametrize("order", "CF")
def test_memory_is_shared_both_ways(dtype, order):
    for rank in range(6):
        array = np.zeros((2, 3, 5, 4, 6)[:rank], dtype, order)
        tensor = fd.from_array(array, copy=False)
        assert str(tensor.dtype) == f"torch.{dtype}"
        array[(1,) * rank] = 1
        assert tensor[(1,) * rank].item() == 1
        tensor[(1,) * rank] = 0
        assert not array.any()


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_permutation_is_a_view(axes):
    array = cube()
    by_name = fd.from_array(xr.DataArray(array, dims=list("abc")), ["abc"[i] for i in axes])
    for tensor in (fd.from_array(array, axes), by_name):
        np.testing.assert_array_equal(tensor, array.transpose(axes))
        assert tensor.data_ptr() == array.ctypes.data


@pytest.mark.parametrize("axes", [(0, 1), (0, 0, 1), (1, 2, 3), ("a", "b", "c")])
def test_bad_permutation(axes):
    with pytest.raises(ValueError, match="each of"):
        fd.from_array(cube(), axes)


def read_only():
    array = cube()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("array", "reason"),
    [
        (cube()[:, ::-1], "negative strides"),
        (cube()[:1][::-1], "negative strides"),
        (cube(">f8"), "byte order"),
        (read_only(), "read-only"),
        (np.broadcast_to(1.0, (2, 3)), "read-only"),
        (np.ones(4, "f8,i1")["f0"], "whole items"),
        (np.ma.masked_less(cube(), 0), "masked"),
    ],
)
def test_unsafe_memory_is_copied_or_refused(array, reason):
    before = array.copy()
    tensor = fd.from_array(array)
    np.testing.assert_array_equal(tensor, before)
    tensor += 1
    np.testing.assert_array_equal(array, before)
    with pytest.raises(ValueError, match=reason):
        fd.from_array(array, copy=False)


def test_read_only_map_survives_a_write(tmp_path):
    np.save(tmp_path / "a.npy", cube())
    fd.from_array(np.load(tmp_path / "a.npy", mmap_mode="r")).zero_()
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), cube())


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_masked_cells_become_nan(dtype):
    tensor = fd.from_array(np.ma.masked_equal(np.array([1, 2, 3], dtype), 2))
    np.testing.assert_array_equal(tensor, [1, np.nan, 3])


def test_copy_device_and_gradient_options():
    array = cube()
    assert fd.from_array(array, copy=True).data_ptr() != array.ctypes.data
    assert fd.from_array(array, device="meta").is_meta
    with pytest.raises(ValueError, match="not meta"):
        fd.from_array(array, device="meta", copy=False)
    leaf = fd.from_array(array, (2, 0, 1), requires_grad=True)
    (3 * leaf).sum().backward()
    assert leaf.grad.shape == (5, 2, 3) and (leaf.grad == 3).all()


def test_tensor_keeps_its_array_alive():
    array = cube().copy()
    alive, tensor = weakref.ref(array), fd.from_array(array)
    del array
    gc.collect()
    assert alive() is not None and tensor.sum() == 435


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.ndim, self.strides, self.copy = (
            array.ndim,
            array.strides,
            lambda: Foreign(array.copy()),
        )
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_shares_memory_and_never_sees_negative_strides():
    array = cube()
    assert fd.from_array(Foreign(array)).data_ptr() == array.ctypes.data
    np.testing.assert_array_equal(fd.from_array(Foreign(array[::-1])), array[::-1])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (xr.DataArray(cube()).chunk(), "lazy"),
        ([1.0], "not list"),
        (np.array(["a"]), "do not share"),
    ],
)
def test_what_is_not_an_array(array, message):
    with pytest.raises(TypeError, match=message):
        fd.from_array(array)


def test_blob_shares_a_buffer_or_an_address():
    array = np.asfortranarray(cube("float32"))
    address = array.ctypes.data
    for data in (array, memoryview(array.T), address, ctypes.c_void_p(address)):
        tensor = fd.from_blob(data, (2, 3, 5), (1, 2, 6), torch.float32)
        np.testing.assert_array_equal(tensor, array)
        tensor[1, 2, 3] += 1
        assert tensor[1, 2, 3] == array[1, 2, 3]
    assert array[1, 2, 3] == 28 + 4


def test_blob_reads_foreign_byte_order_and_read_only_bytes():
    np.testing.assert_array_equal(
        fd.from_blob(cube(">f4").tobytes(), (30,), (1,), ">f4"), range(30)
    )


@pytest.mark.parametrize(
    ("data", "shape", "strides", "message"),
    [
        (cube(), (2, 15), (120, 8), "count items"),
        (cube(), (2, 15), (1,), "as long"),
        (cube(), (2,), (-1,), "negative"),
        (cube(">f8"), (2,), (1,), "byte order"),
        (cube()[..., ::2], (2,), (1,), "contiguous"),
        (0, (2,), (1,), "not an address"),
    ],
)
def test_bad_blob(data, shape, strides, message):
    with pytest.raises(ValueError, match=message):
        fd.from_blob(data, shape, strides, "float64")
