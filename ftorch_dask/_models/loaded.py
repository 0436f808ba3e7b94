"""A model in memory on one device: the cache, calling it, and noticing if that changes it."""

import contextlib
import itertools
import re
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ftorch_dask._models.devices import arithmetic, in_tf32, without_cudnn
from ftorch_dask._models.dispatch import ConvolutionTF32, can_intercept, original_errors, version
from ftorch_dask._models.formats import dropout, exported, torchscript
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._spec.arguments import Position, Signature
from ftorch_dask._spec.errors import StatefulModelError, quietly, whole_number
from ftorch_dask._spec.options import setting

Keys = tuple[str, ...] | None  # of a model's results, if it returns a dict
_T = TypeVar("_T")
_MOST_REMEMBERED = 64
_RECURRENT = re.compile(r"\b(lstm|gru|rnn_tanh|rnn_relu)\b")
_RANDOM = re.compile(
    r"rand|dropout|bernoulli|normal_?\b|uniform|multinomial|poisson|binomial|exponential|geometric"
    r"|cauchy|_gamma|dirichlet|rrelu"
)
_LARGEST_HASHED = 1 << 14  # elements. Of a larger tensor, only some are hashed
_TORCH_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
_Key = tuple[str, torch.device, bool]  # a model's hash, its device, and whether dropout is on
_COUNTS: Counter[str] = Counter()
_CACHE_LOCK, _LOADING = threading.Lock(), threading.Lock()  # two, so that a slow load delays no hit


class LoadedModel:
    """A model on one device. All threads share one that is cached, so nothing may change it."""

    def __init__(
        self, archive: ModelArchive, device: torch.device, keep_dropout: bool = False
    ) -> None:
        self.name, self.format, self.device = archive.name, archive.format, device
        opened = archive.open(device, keep_dropout)
        self.exported: Any = opened if archive.format == "pt2" else None
        with quietly():
            self.module = opened.module() if self.exported else opened
        self.source = torchscript.Source(opened) if archive.format == "torchscript" else None
        if self.source and self.source.autocast:  # only the profiling executor heeds it
            raise ValueError(
                f"{self.name} has a torch.autocast block, which its TorchScript would ignore here. "
                "Pass the result of torch.export.export, or remove the block and use the precision "
                "option."
            )
        weights = self.weights()
        self.dtype = next((each.dtype for each in weights if each.is_floating_point()), None)
        scales = (each for each in [*weights, *self.module.buffers()] if each.ndim)
        self.partly_double = not self.exported and any(x.dtype == torch.float64 for x in scales)
        given = exported.by_argument(opened).items() if self.exported else ()
        self.examples = {place: x for place, x in given if isinstance(x, Tensor)}
        if self.source or self.exported:
            names = " ".join(self.source.operators if self.source else exported.operators(opened))
            convolves, recurs = "conv" in names, bool(_RECURRENT.search(names))
        else:  # Python's code could call anything
            names, convolves = "rand", True
            recurs = any(isinstance(x, torch.nn.RNNBase) for x in self.module.modules())
        self.may_draw = bool(_RANDOM.search(names))  # even in a branch that no recording takes
        self._cudnn_convolutions = convolves and _has_cudnn(device)
        self._cudnn_rnn = recurs and _has_cudnn(device)
        self.lock = threading.RLock()
        self.scratch: set[str] = set()  # attributes that each call writes before it reads them
        self._known: dict[Hashable, Any] = {}
        own = attributes(self.module)
        self._state = {name: _fingerprint(value) for name, value in own.items()}
        self._on_device = _samples_on_device(own)
        # TorchScript's own objects cannot be watched, so the code must not assign to them.
        assigned = self.source.assigned if self.source else ()
        for name, value in own.items():
            plain = isinstance(value, Tensor | int | float | str | list | tuple | dict | None)
            if not plain and any(hasattr(value, each) for each in assigned):
                raise self.stateful_error(name)

    def __call__(
        self, tensors: Sequence[Tensor], signature: Signature | None = None
    ) -> tuple[list[Tensor], Keys]:
        """Run the model as saved. Threads take turns at one that has scratch attributes."""
        with contextlib.ExitStack() as stack:
            if self.scratch:
                stack.enter_context(self.lock)
            if self._cudnn_convolutions and can_intercept():
                stack.enter_context(ConvolutionTF32(in_tf32()))
            return call_module(self.module, tensors, signature)

    def forward(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor] | None,
        requires_grad: bool,
        shared: bool = True,
    ) -> tuple[Tensor, ...]:
        """Run a caller's tensors. Give the results with their graph, in `outputs`, or as copies.

        Only a model that is not `shared` may change its own state, as it does in training.
        """
        kernels = self.kernels("native", requires_grad)
        with torch.set_grad_enabled(requires_grad), arithmetic("native", self.device), kernels:
            results, _ = self([x.clone(memory_format=torch.contiguous_format) for x in inputs])
        if shared:
            self.check_state()
        if outputs is not None:
            _require_fit(self.name, results, outputs)
        if requires_grad:
            return tuple(results)
        # A result may be a view of the weights, or of an input that is also an output.
        copies = tuple(result.detach().clone() for result in results)
        for output, result in zip(outputs or (), copies, strict=False):
            output.detach().copy_(result)
        return tuple(outputs or copies)

    def kernels(self, precision: str, gradients: bool) -> contextlib.AbstractContextManager[None]:
        """Return a context that turns cuDNN off, if it cannot run this model as asked.

        Its recurrent layer has no backward pass in evaluation mode, and gets float16 for bfloat16
        from autocast. That layer, and a convolution's backward pass, cannot be kept from TF32.
        """
        may_use_tf32 = self._cudnn_convolutions and (gradients or not can_intercept())
        too_coarse = precision == "native" and (self._cudnn_rnn or may_use_tf32)
        traced = self.source and "_convolution" in self.source.operators
        if too_coarse and traced and not can_intercept():
            raise RuntimeError(
                f"Tracing baked TF32 into the convolutions of {self.name}, and torch "
                f"{torch.__version__} gives no way to undo it. Script it, or pass precision='tf32'."
            )
        unable = self._cudnn_rnn and (gradients or precision == "bfloat16")
        return without_cudnn() if too_coarse or unable else contextlib.nullcontext()

    def input_dtype(self, argument: Position) -> torch.dtype | None:
        """Return the dtype that an argument should have, or None if the model does not tell."""
        return self.examples[argument].dtype if argument in self.examples else self.dtype

    def weights(self) -> list[Tensor]:
        """List the model's weights, wherever its format keeps them."""
        found = list(self.module.parameters())
        if not found and self.source:  # a frozen module has neither parameters nor buffers
            found = [each for each in torchscript.constants(self.module) if each.ndim]
        found = found or list(self.module.buffers())
        if not found:
            plain = attributes(self.module).values() if self.format != "pickle" else ()
            found = [each for each in plain if isinstance(each, Tensor) and each.ndim]
        return sorted(found, key=lambda each: each.ndim < 2)  # layers before scales

    def remember(self, key: Hashable, find: Callable[[], _T]) -> _T:
        """Cache a fact about this model. Only one thread calls `find`, and only once."""
        if (known := self._known.get(key)) is None:
            with self.lock:
                known = self._known[key] = self._known.get(key) or [find()]
                if len(self._known) > _MOST_REMEMBERED:
                    del self._known[next(iter(self._known))]
        return known[0]

    def changes(self) -> dict[str, Any]:
        """Give the attributes that differ from those loaded, apart from the scratch ones."""
        with self.lock:
            own = {key: x for key, x in attributes(self.module).items() if key not in self.scratch}
            same = {name: x for name, x in own.items() if _fingerprint(x) == self._state.get(name)}
            if samples := _samples_on_device(same):
                # They are compared where they are, and one transfer brings back a flag for each.
                flags = [(x != self._on_device[key]).any() for key, x in samples.items()]
                for name in itertools.compress(samples, torch.stack(flags).tolist()):
                    del same[name]
            return {name: x for name, x in own.items() if name not in same}

    def check_state(self) -> None:
        """Raise if running the model has changed it."""
        for name in self.changes():
            raise self.stateful_error(name)

    def stateful_error(self, attribute: str) -> StatefulModelError:
        return StatefulModelError(
            f"{self.name} changes its own state ({attribute!r}) when it runs, so its results would "
            "depend on the order of chunks. Pass that state in and out, with state=. If the "
            "model was traced or exported in training mode, call .eval() first."
        )


@contextlib.contextmanager
def without_gradients() -> Iterator[None]:
    """Turn gradients off, and leave inference_mode if the caller is in it.

    That mode fails on a scripted module that has once run with gradients.
    """
    with torch.inference_mode(False), torch.no_grad():
        yield


def call_module(
    module: Callable[..., Any], tensors: Sequence[Tensor], signature: Signature | None = None
) -> tuple[list[Tensor], Keys]:
    """Call a module, and return its results as a list, with their names if they have any."""
    dropout.in_branches(
        module,
        lambda spare: call_module(spare, [x.detach().clone() for x in tensors], signature)[0],
    )
    positional, named = signature.bound(tensors) if signature else (tensors, {})
    with torchscript.interpreted(), original_errors():
        result = module(*positional, **named)
    names = tuple(result) if isinstance(result, Mapping) else None
    results = list(result.values()) if isinstance(result, Mapping) else _flat(result)
    if others := [type(each).__name__ for each in results if not isinstance(each, Tensor)]:
        raise TypeError(
            f"The model returned {others[0]} where a tensor should be. It must return a "
            "tensor, or a tuple, list or flat dict of them."
        )
    return results, names


def _flat(result: Any) -> list[Any]:
    """Flatten nested tuples, such as an LSTM's (output, (h, c))."""
    nested = isinstance(result, tuple | list)
    return [x for each in result for x in _flat(each)] if nested else [result]


def _require_fit(model: str, results: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    if len(results) != len(outputs):
        raise ValueError(
            f"{model} returns {len(results)} tensors, but {len(outputs)} outputs were given."
        )
    for number, (result, output) in enumerate(zip(results, outputs, strict=True)):
        if result.shape != output.shape or not torch.can_cast(result.dtype, output.dtype):
            raise ValueError(
                f"Result {number} of {model} has shape {tuple(result.shape)} and {result.dtype}, "
                f"which does not fit an output of shape {tuple(output.shape)} and {output.dtype}."
            )


def _has_cudnn(device: torch.device) -> bool:
    return device.type == "cuda"


def attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Give each parameter, buffer and plain attribute by name."""
    found: dict[str, Any] = dict(module.named_parameters()) | dict(module.named_buffers())
    for path, each in module.named_modules():
        own = torchscript.attributes(each) if torchscript.is_compiled(each) else dict(vars(each))
        for name, value in own.items():
            if name not in _TORCH_ATTRIBUTES and not name.startswith("__") and not callable(value):
                found[f"{path}.{name}".lstrip(".")] = value
    return found


def _fingerprint(value: Any) -> Any:
    """Summarize a value cheaply, so that a change to it shows."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_quantized:
            return version(value)
        # The version misses writes through `.data`, and the content misses writes that were undone.
        content = hash(_sample(value).numpy().tobytes()) if _on_host(value) else None
        return value.shape, value.dtype, value.device, version(value), content
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [_fingerprint(item) for item in value]
    if hasattr(value, "tobytes"):
        return hash(value.tobytes())
    return repr(value) if isinstance(value, int | float | str | None) else None


def _sample(x: Tensor) -> Tensor:
    """Copy the bytes of some evenly spaced elements, on the tensor's own device."""
    flat = x.detach().reshape(-1)
    some = flat[:: 1 + len(flat) // _LARGEST_HASHED].clone(memory_format=torch.contiguous_format)
    return some.view(torch.uint8)


def _samples_on_device(own: Mapping[str, Any]) -> dict[str, Tensor]:
    """Sample the tensors that are on an accelerator, whose content `_fingerprint` leaves out."""
    tensors = ((name, x) for name, x in own.items() if isinstance(x, Tensor) and not _on_host(x))
    return {name: _sample(x) for name, x in tensors if x.layout == torch.strided}


def _on_host(x: Tensor) -> bool:
    return x.is_cpu


_MODELS: OrderedDict[_Key, LoadedModel] = OrderedDict()


class CacheInfo(NamedTuple):
    loads: int
    hits: int
    size: int


def load_model(
    archive: ModelArchive, device: torch.device, keep_dropout: bool = False
) -> LoadedModel:
    """Return the model on `device`. It is loaded once, however many threads ask."""
    key = (archive.sha256, device, keep_dropout)
    if found := _find(key):
        return found
    # Weights made under a caller's inference_mode could never be differentiated through.
    with _LOADING, torch.inference_mode(False):
        if found := _find(key):
            return found
        model = LoadedModel(archive, device, keep_dropout)
        limit = whole_number(setting("cache_size"), "ftorch.cache_size")
        with _CACHE_LOCK:
            _COUNTS["loads"] += 1
            _MODELS[key] = model
            # The limit is for each device, since a GPU's model is also loaded on the CPU.
            for old in [each for each in _MODELS if each[1] == device][:-limit]:
                del _MODELS[old]
        return model


def _find(key: _Key) -> LoadedModel | None:
    with _CACHE_LOCK:
        if key in _MODELS:
            _COUNTS["hits"] += 1
            _MODELS.move_to_end(key)
        return _MODELS.get(key)


def cache_info() -> CacheInfo:
    """Count what this process's cache of models has done.

    ``client.run(fd.cache_info)`` asks every worker.

    Returns
    -------
    CacheInfo
        A named tuple of the models that were loaded (``loads``), the uses of one that was loaded
        already (``hits``), and the models that are held now (``size``).

    See Also
    --------
    clear_cache, worker_table

    Examples
    --------
    >>> model = Model(torch.nn.ReLU())
    >>> clear_cache()
    >>> for _ in range(3):
    ...     _ = model.forward([torch.ones(1)])
    >>> cache_info()
    CacheInfo(loads=1, hits=2, size=1)
    """
    with _CACHE_LOCK:
        return CacheInfo(_COUNTS["loads"], _COUNTS["hits"], len(_MODELS))


def clear_cache() -> None:
    """Drop this process's models, and start its counts again.

    See Also
    --------
    cache_info

    Examples
    --------
    >>> clear_cache()
    >>> cache_info()
    CacheInfo(loads=0, hits=0, size=0)
    """
    with _CACHE_LOCK:
        _MODELS.clear()
        _COUNTS.clear()
