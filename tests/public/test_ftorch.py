import inspect
import operator
import re
import warnings

import numpy as np
import pytest
import torch
from support import FORMS, Lambda, export, jit_load, mlp, plain, quiet, script
from torch import nn

import ftorch_dask as fd
from ftorch_dask import ftorch as ft

# Every call here that expects no warning must give none, of ours or of torch's.
pytestmark = pytest.mark.filterwarnings("error")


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
    assert ft.torch_kHIP == 1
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


class Autocasting(nn.Module):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x


@pytest.mark.parametrize("options", [{}, {"requires_grad": True}, {"is_training": True}])
def test_an_autocast_block_is_refused_in_the_handles_own_copy_too(options):
    with pytest.raises(ValueError, match="autocast"):
        ft.torch_model_load(script(Autocasting()), ft.torch_kCPU, **options)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("shapes", [[(2, 5)], [(5,), (5,)]])
def test_wrong_outputs_are_never_broadcast(shapes, requires_grad):
    model = ft.torch_model_load(diagonal([2] * 5), ft.torch_kCPU)
    outputs = [wrap(np.zeros(shape, "float32")) for shape in shapes]
    with pytest.raises(ValueError, match="output"):
        ft.torch_model_forward(model, [wrap(ramp())], outputs, requires_grad)


def noise(*shape, order="F", seed=0):
    return np.random.default_rng(seed).uniform(0.5, 2, shape).astype("float32", order=order)


def values(handle):
    return handle.tensor.detach().numpy()


def ones(*shape, **options):
    return ft.torch_tensor_ones(len(shape), shape, ft.torch_kFloat32, ft.torch_kCPU, **options)


def test_every_public_name_is_listed_and_documents_its_arguments():
    modules = [each for each in vars(ft).values() if inspect.ismodule(each)]
    defined = {name for module in modules for name in vars(module) if name.startswith("torch_")}
    assert defined == set(ft.__all__)
    public = [getattr(ft, name) for name in ft.__all__]
    assert [each for each in filter(inspect.isclass, public) if ">>> " not in each.__doc__] == []
    for function in filter(inspect.isfunction, public):
        if ">>> " not in function.__doc__:  # so it names the head of its family, which shows it
            head = getattr(ft, re.search(r"`(torch_\w+)`", function.__doc__)[1])
            names = [function.__name__, *(key for key, x in vars(head).items() if x is function)]
            assert re.search(rf">>> .*\.({'|'.join(names)})\(", head.__doc__), function
            continue
        signature = inspect.signature(function)
        section = function.__doc__.partition("Parameters\n")[2]
        assert all(name in section for name in signature.parameters), function
        assert ("Returns\n" in section) == (str(signature.return_annotation) != "None"), function


@pytest.mark.parametrize("name", ["empty", "zeros", "ones"])
def test_tensors_with_memory_of_their_own(name):
    construct = getattr(ft, f"torch_tensor_{name}")
    x = construct(3, np.array([2, 3, 5]), ft.torch_kFloat64, ft.torch_kCPU, -1, True)
    assert (x.get_shape(), x.get_stride()) == ([2, 3, 5], [15, 5, 1])
    assert x.tensor.dtype == torch.float64 and x.requires_grad() and x.tensor.is_leaf
    if name != "empty":
        np.testing.assert_array_equal(values(x), getattr(np, name)((2, 3, 5)))
    assert not construct(1, [2], ft.torch_kInt16, ft.torch_kCPU).requires_grad()
    with pytest.raises(ValueError, match="ndims is 2"):
        construct(2, [2], ft.torch_kFloat32, ft.torch_kCPU)
    with pytest.raises(ValueError, match="dtype must be"):
        construct(1, [2], 5, ft.torch_kCPU)


def test_methods_are_procedures_too_and_have_the_names_of_both_versions(capsys):
    array = noise(2, 3, 5)
    x = wrap(array, requires_grad=True)
    expected = {"rank": 3, "shape": [2, 3, 5], "stride": [1, 2, 6], "dtype": 6}
    for name, value in (expected | {"device_type": 0, "device_index": -1}).items():
        assert getattr(ft, f"torch_tensor_get_{name}")(x) == value
        assert getattr(x, f"get_{name}")() == getattr(x, name)() == value
    assert ft.torch_tensor_requires_grad(x)
    ft.torch_tensor_print(x)
    assert capsys.readouterr().out == f"{torch.from_numpy(array)}\n"
    y = -x
    ft.torch_tensor_backward(y, ones(2, 3, 5))
    ft.torch_tensor_zero_grad(y)
    assert x.tensor.grad.all()
    ft.torch_tensor_zero_grad(x)
    ft.torch_tensor_zero(x)
    assert not x.tensor.grad.any() and not array.any()


def formula(a, b, scalar):
    return scalar * (a**3 - b * b / scalar) + (-a) / b ** np.float32(0.5)


def test_operators_match_numpy_and_their_gradients_match_torch():
    arrays = noise(2, 3, 5), noise(2, 3, 5, order="C", seed=1), noise(1)
    handles = [wrap(x, requires_grad=True) for x in arrays]
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    out, seed = np.empty((2, 3, 5), "float32", "F"), noise(2, 3, 5, seed=2)
    result = wrap(out)
    ft.torch_tensor_assign(result, formula(*handles))
    np.testing.assert_allclose(out, formula(*arrays), atol=1e-5)
    ft.torch_tensor_backward(result, wrap(seed))
    formula(*tensors).backward(torch.from_numpy(seed))
    for handle, tensor in zip(handles, tensors, strict=True):
        gradient = np.empty(tensor.shape, "float32", "F")
        ft.torch_tensor_get_gradient(wrap(gradient), handle)
        np.testing.assert_allclose(gradient, tensor.grad, rtol=1e-5)
        np.testing.assert_array_equal(values(ft.torch_tensor_get_gradient(tensor=handle)), gradient)
    with pytest.raises(ValueError, match="gradient must have shape"):
        ft.torch_tensor_get_gradient(ones(5), handles[2])


@pytest.mark.parametrize("other", [2.0, np.float32(2), np.ones(3), torch.ones(3)], ids=type)
def test_operators_refuse_what_fortran_would_not_compile(other):
    for function in (operator.add, operator.sub, operator.mul, operator.truediv):
        for operands in ((ones(3), other), (other, ones(3))):
            with pytest.raises(TypeError, match="two torch_tensors"):
                function(*operands)
    with pytest.raises(TypeError, match="exponent"):
        ones(3) ** ones(3)


def test_assignment_copies_and_takes_the_inputs_requires_grad():
    array, x = np.zeros(3), ones(3, requires_grad=True)
    new, linked = ft.torch_tensor(), wrap(array)
    for output in (new, linked):
        ft.torch_tensor_assign(output, x)
        assert output.requires_grad() and output.tensor.tolist() == [1, 1, 1]
        ft.torch_tensor_assign(output, wrap(ramp(3)))
        assert not output.requires_grad()
    assert array.tolist() == [0, 1, 2] and x.tensor.tolist() == [1, 1, 1]


def test_a_weight_that_is_assigned_to_is_still_the_models():
    model, y = ft.torch_model_load(diagonal([2, 3]), ft.torch_kCPU, requires_grad=True), ones(2)
    (weight,) = ft.torch_model_parameters(model)
    ft.torch_tensor_assign(weight, ones(2, 2))
    assert weight.tensor is model.module.weight and not weight.requires_grad()
    weight.tensor.requires_grad_()
    ft.torch_model_forward(model, [wrap(ramp(2))], [y], requires_grad=True)
    ft.torch_tensor_backward(y, ones(2))
    assert y.tensor.tolist() == [1, 1]
    assert ft.torch_tensor_get_gradient(weight).tensor.tolist() == [[0, 1], [0, 1]]


def test_copies_between_handles_on_one_array():
    x = ramp(9).reshape(3, 3)
    ft.torch_tensor_to(wrap(x, permute_dims=[2, 1]), wrap(x))
    np.testing.assert_array_equal(x, ramp(9).reshape(3, 3).T)
    x = ramp(6)
    ft.torch_tensor_assign(wrap(x[1:]), wrap(x[:-1]))
    assert x.tolist() == [0, 0, 1, 2, 3, 4]


def test_a_new_graph_replaces_the_old_one():
    x, y = wrap(4 * ramp(2), requires_grad=True), ones(2)
    ft.torch_tensor_assign(y, x**0.5)  # whose slope at 0 is infinite
    warned("graph already", ft.torch_tensor_assign, y, x * x)
    ft.torch_tensor_backward(y, ones(2))
    assert x.tensor.grad.tolist() == [0, 8]


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda model, y: ft.torch_model_forward(model, [ones(2)], [y]),
        lambda model, y: ft.torch_tensor_to(ones(2), y),
        lambda model, y: y.zero(),
    ],
)
def test_plain_values_leave_no_graph(overwrite):
    model, y = ft.torch_model_load(diagonal([2, 3]), ft.torch_kCPU), ones(2)
    ft.torch_model_forward(model, [ones(2, requires_grad=True)], [y], requires_grad=True)
    overwrite(model, y)
    with pytest.raises(RuntimeError, match="has no graph"):
        ft.torch_tensor_backward(y, ones(2))


@pytest.mark.parametrize("name", ["iadd", "isub", "imul", "itruediv", "ipow"])
def test_in_place_operators_leave_no_array_stale(name):
    with pytest.raises(TypeError, match="torch_tensor_assign"):
        getattr(operator, name)(wrap(ramp()), 2 if name == "ipow" else ones(5))


def test_to_casts_into_the_targets_array_and_never_broadcasts():
    source, target = 10 * noise(2, 3, 5), np.zeros((2, 3, 5), "int16")
    ft.torch_tensor_to(wrap(source), wrap(target), non_blocking=True)
    np.testing.assert_array_equal(target, source.astype("int16"))
    with pytest.raises(ValueError, match=r"must have shape \[5\], not \[2, 3, 5\]"):
        ft.torch_tensor_to(ones(5), wrap(target))


@pytest.mark.parametrize(("name", "slope"), [("sum", 1), ("mean", 1 / 30)])
def test_reductions_fill_one_item_and_need_no_seed(name, slope):
    reduce, array, out = getattr(ft, f"torch_tensor_{name}"), noise(2, 3, 5), np.zeros(1, "float32")
    x, loss = wrap(array, requires_grad=True), wrap(out)
    reduce(loss, x)
    np.testing.assert_allclose(out, [getattr(array, name)()], rtol=1e-6)
    ft.torch_tensor_backward(loss)
    np.testing.assert_allclose(x.tensor.grad, slope, rtol=1e-6)
    for shape in ((), (2,), (1, 1)):
        with pytest.raises(ValueError, match=r"must have shape \[1\]"):
            reduce(ones(*shape), x)


def test_retain_graph_by_name_and_in_either_of_fortrans_places():
    x = wrap(np.array([3.0], "float32"), requires_grad=True)
    y = x * x
    ft.torch_tensor_backward(y, retain_graph=True)
    ft.torch_tensor_backward(y, True)
    ft.torch_tensor_backward(y, ones(1), True)
    ft.torch_tensor_backward(y)
    assert x.tensor.grad.item() == 4 * 6
    with pytest.raises(RuntimeError, match="second time"):
        ft.torch_tensor_backward(y)


def test_training_with_a_torch_optimiser_matches_torch_and_is_saved(tmp_path):
    net, x, target = mlp(3, 4, 2), noise(5, 3), noise(5, 2, seed=1)
    model = ft.torch_model_load(net, ft.torch_kCPU, is_training=True)
    weights = [ft.torch_tensor() for _ in net.parameters()]
    ft.torch_model_parameters(model, weights)
    both = torch.optim.SGD([*(each.tensor for each in weights), *net.parameters()], lr=0.1)
    for _ in range(3):
        both.zero_grad()
        y, loss = ones(5, 2), ones(1)
        ft.torch_model_forward(model, [wrap(x)], [y], requires_grad=True)
        ft.torch_tensor_mean(loss, (y - wrap(target)) ** 2)
        ft.torch_tensor_backward(loss)
        nn.functional.mse_loss(net(torch.from_numpy(x)), torch.from_numpy(target)).backward()
        both.step()
    ft.torch_model_save(model, tmp_path / "trained.pt")
    saved = jit_load(tmp_path / "trained.pt")
    np.testing.assert_allclose(plain(saved, x), plain(net, x), atol=1e-6)
    assert not np.allclose(plain(saved, x), plain(mlp(3, 4, 2), x), atol=1e-2)


def test_parameters_need_one_unconstructed_handle_each_and_spare_the_cache():
    layer = diagonal([2] * 5)
    model = ft.torch_model_load(layer, ft.torch_kCPU)
    for handles, message in (([], "has 1 parameters"), ([ones(5, 5)], "must not be constructed")):
        with pytest.raises(ValueError, match=message):
            ft.torch_model_parameters(model, handles)
    (weight,) = ft.torch_model_parameters(model)
    weight.zero()
    y = ones(5)
    ft.torch_model_forward(model, [wrap(ramp())], [y])
    assert not y.tensor.any()
    np.testing.assert_array_equal(forward(layer, ramp()), [[0, 2, 4, 6, 8]])


def test_looking_at_a_model_and_saving_it_leave_it_shared(tmp_path, capsys):
    layer = diagonal([2, 3])
    model = ft.torch_model_load(layer, ft.torch_kCPU)
    ft.torch_model_print_parameters(model)
    assert capsys.readouterr().out == f"weight:\n{layer.weight.detach()}\n"
    ft.torch_model_save(model, str(tmp_path / "same.pt"))
    assert torch.equal(jit_load(tmp_path / "same.pt").weight, layer.weight)
    assert not ft.torch_model_is_training(model) and model._own is None


def test_is_training_and_saving_in_each_format(tmp_path):
    frozen = quiet(torch.jit._freeze.freeze, script(mlp(3, 2)))
    pickled, exported = Lambda(torch.relu), export(mlp(3, 2), torch.ones(2, 3))
    for source in (mlp(3, 2), frozen, pickled, exported):
        assert not ft.torch_model_load(source, ft.torch_kCPU, requires_grad=True).is_training()
    assert ft.torch_model_is_training(ft.torch_model_load(pickled, ft.torch_kCPU, is_training=True))
    for source in (pickled, exported):
        with pytest.raises(ValueError, match="FTorch saves TorchScript"):
            ft.torch_model_save(ft.torch_model_load(source, ft.torch_kCPU), tmp_path / "net.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_training", [False, True])
def test_deleting_models_and_tensors(is_training, tmp_path):
    model = ft.torch_model_load(nn.ReLU(), ft.torch_kCPU, is_training=is_training)
    one, several = ones(1), [ones(1), ones(2)]
    for handle in (model, one, several):
        ft.torch_delete(handle)
    ft.torch_model_delete(model)
    uses = [one.get_rank, several[1].get_rank, model.is_training, model.print_parameters]
    uses.append(lambda: ft.torch_model_forward(model, [ones(1)], [ones(1)]))
    uses.append(lambda: ft.torch_model_parameters(model))
    uses.append(lambda: ft.torch_model_save(model, tmp_path / "net.pt"))
    for use in uses:
        with pytest.raises(RuntimeError, match="has been deleted"):
            use()
    with pytest.raises(TypeError, match="torch_model"):
        ft.torch_model_delete(ones(1))


def warned(message, function, *args):
    """Call a function that must give one warning, which names Fortran and the caller's line."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    (warning,) = caught
    assert message in str(warning.message) and "Fortran" in str(warning.message)
    assert (warning.category, warning.filename) == (UserWarning, __file__)


@pytest.mark.parametrize("shape", [(5,), (1, 1), (2, 3)])
def test_backward_on_a_non_scalar_warns_and_uses_ones(shape):
    x = ones(*shape, requires_grad=True)
    warned("external_gradient", ft.torch_tensor_backward, x + x)
    np.testing.assert_array_equal(x.tensor.grad, np.full(shape, 2))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_backward_on_a_scalar_is_quiet(shape):
    ft.torch_tensor_backward(-ones(*shape, requires_grad=True))


class Listing(nn.Module):
    def forward(self, x):
        return [2 * x]


class Naming(nn.Module):
    def forward(self, x):
        return {"y": 2 * x}


class Nesting(nn.Module):
    def forward(self, x):
        return ((2 * x,),)


class Viewing(nn.Module):
    def forward(self, x):
        return (2 * x).view(-1).view(x.shape)


class Writing(nn.Module):
    def forward(self, x):
        x[:, :] *= 2
        return x


class Careful(nn.Module):
    """Views and writes that Fortran takes."""

    def forward(self, x):
        return (x.clone().mul_(2).view(x.shape).reshape(-1).view(x.shape),)


FAULTS = [
    (Listing, "returns a list"),
    (Naming, "returns a dict"),
    (Nesting, "returns a tuple inside a tuple"),
    (Viewing, "strides [[1, 2, 6]]"),
    (Writing, "writes to its input"),
]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("form", ["scripted", "pickled", "exported"])
@pytest.mark.parametrize(("kind", "message"), FAULTS)
def test_a_forward_that_fails_in_fortran_warns_and_works(kind, message, form, requires_grad):
    net, array = kind(), noise(2, 3, 5)
    if form != "scripted":
        net = Lambda(net) if form == "pickled" else export(net, torch.ones(2, 3, 5))
    model = ft.torch_model_load(net, ft.torch_kCPU)
    for _ in range(2):
        x, y = wrap(array, requires_grad=requires_grad), ones(2, 3, 5)
        warned(message, ft.torch_model_forward, model, [x], [y], requires_grad)
        np.testing.assert_array_equal(values(y), 2 * noise(2, 3, 5))
        np.testing.assert_array_equal(array, noise(2, 3, 5))


def test_plain_torch_shows_the_faults_that_are_warned_of():
    array = noise(2, 3, 5)
    with pytest.raises(RuntimeError, match="view size"):
        script(Viewing())(torch.from_numpy(array))
    script(Careful())(torch.from_numpy(array))
    script(Writing())(torch.from_numpy(array))
    np.testing.assert_array_equal(array, 2 * noise(2, 3, 5))


def test_a_view_warns_only_for_the_layouts_that_it_fails_on():
    model = ft.torch_model_load(Viewing(), ft.torch_kCPU)
    for x in (wrap(noise(2, 3, order="C")), wrap(noise(1, 3)), wrap(noise(6))):
        ft.torch_model_forward(model, [x], [ones(*x.shape())])
    ft.torch_model_forward(model, [wrap(noise(2, 3), permute_dims=[2, 1])], [ones(3, 2)])
    warned(".view", ft.torch_model_forward, model, [wrap(noise(2, 3))], [ones(2, 3)])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("net", [Careful(), mlp(5, 8, 5)], ids=["careful", "mlp"])
def test_ordinary_models_give_no_warning_on_column_major_arrays(net, form):
    x = noise(2, 3, 5)
    (y,) = forward(FORMS[form](net, torch.ones(2, 3, 5)), x)
    expected = 2 * x if isinstance(net, Careful) else plain(net, x)
    np.testing.assert_allclose(y, expected, atol=1e-6)


def test_the_trial_leaves_random_state_and_running_statistics_alone():
    net, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()), noise(8, 3)
    model, y = ft.torch_model_load(net, ft.torch_kCPU, is_training=True), ones(8, 3)
    torch.manual_seed(1)
    for _ in range(2):
        ft.torch_model_forward(model, [wrap(x)], [y])
    torch.manual_seed(1)
    for _ in range(2):
        expected = net(torch.from_numpy(x).contiguous())
    torch.testing.assert_close(y.tensor, expected)
    torch.testing.assert_close(model.module.state_dict(), net.state_dict())


@pytest.mark.parametrize("is_training", [False, True])
def test_batch_sizes_share_one_trial_and_a_failed_recording_is_no_fault(is_training, monkeypatch):
    recordings = []

    def refuse(function, tensors):
        recordings.append(tensors[0].is_contiguous())
        raise RuntimeError("this torch cannot record")

    monkeypatch.setattr("ftorch_dask.ftorch._models.record", refuse)
    model = ft.torch_model_load(nn.ReLU(), ft.torch_kCPU, is_training=is_training)
    for rows in (2, 3, 7):
        ft.torch_model_forward(model, [wrap(noise(rows, 5))], [ones(rows, 5)])
    assert recordings == [False, True]


def test_an_array_on_another_device_than_its_tensor_warns():
    model, y = ft.torch_model_load(nn.ReLU(), ft.torch_kCPU), ones(5)
    y._array = torch.empty(5, device="meta")  # a second device, on a machine that has no GPU
    warned("stale", ft.torch_model_forward, model, [wrap(ramp())], [y])
    warned("stale", ft.torch_tensor_assign, y, ones(5))
    ft.torch_model_forward(model, [wrap(ramp())], [y], requires_grad=True)


@pytest.mark.gpu
def test_an_output_on_a_gpu_warns_and_fills_its_array():
    model, out = ft.torch_model_load(diagonal([2] * 5), ft.torch_kCUDA), np.zeros(5, "float32")
    x = ft.torch_tensor_from_array(ramp(), ft.torch_kCUDA)
    y = ft.torch_tensor_from_array(out, ft.torch_kCUDA)
    warned("stale", ft.torch_model_forward, model, [x], [y])
    assert out.tolist() == [0, 2, 4, 6, 8]
    unlinked = ft.torch_tensor_zeros(1, [5], ft.torch_kFloat32, ft.torch_kCUDA)
    for output in (unlinked, wrap(out)):
        ft.torch_model_forward(model, [x], [output])
    ft.torch_tensor_to(unlinked + x, wrap(out))
    assert out.tolist() == [0, 3, 6, 9, 12]
    with pytest.raises(ValueError, match="torch_tensor_to"):
        x + wrap(out)
