"""A trained model that can be compared, hashed and sent to workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from dask.utils import format_bytes

from ftorch_dask._engine.graph.layers import persist
from ftorch_dask._io.model_file import has_spec
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._models.loaded import load_model


class Model:
    """A trained model, named by the hash of its content.

    The source is read once, here. Each process then loads those bytes once for each device, in
    evaluation mode, so workers need no shared disk. A model is a program, so load only those that
    you trust.

    Parameters
    ----------
    source : str, path, bytes, ScriptModule, nn.Module or ExportedProgram
        A file or fsspec URL holds TorchScript or a ``torch.export`` archive. An ``nn.Module`` is
        stored as TorchScript where that works, and else pickled. It is never changed. A file that
        `Parameterization.save` wrote is refused: open that with `load`.

    See Also
    --------
    Parameterization, map_blocks

    Examples
    --------
    >>> (y,) = Model(torch.nn.ReLU()).forward([torch.tensor([[-1.0, 2.0]])])
    >>> y
    tensor([[0., 2.]])
    """

    _archive: ModelArchive

    def __init__(self, source: Any) -> None:
        if isinstance(source, Model | ModelArchive):
            self._archive = source._archive if isinstance(source, Model) else source
            return
        if isinstance(getattr(source, "model", None), Model):
            raise TypeError(
                "A Parameterization is not a bare model. Call it on your data, or pass its .model "
                "to run the network without the spec's packing and scaling."
            )
        self._archive = ModelArchive.read(source)
        if has_spec(self._archive):
            raise ValueError(
                f"{self.name} is a saved Parameterization, and as a bare model it would run "
                "without its packing and scaling. Open it with fd.load. The result has the bare "
                "network as .model, and .to_torchscript writes a file for FTorch."
            )

    @property
    def name(self) -> str:
        """The file's name, or the module's class."""
        return self._archive.name

    @property
    def sha256(self) -> str:
        """The hash of the model's bytes."""
        return self._archive.sha256

    @property
    def format(self) -> str:
        """One of "torchscript", "pt2" and "pickle"."""
        return self._archive.format

    def forward(
        self,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor] | None = None,
        *,
        requires_grad: bool = False,
    ) -> tuple[torch.Tensor, ...]:
        """Run the model as saved, here, on the device that the inputs are on.

        Parameters
        ----------
        inputs : sequence of Tensor
            One for each argument. They are never written to.
        outputs : sequence of Tensor, optional
            Tensors to write the results into, so that the arrays behind them fill.
        requires_grad : bool, default False
            Return the model's own tensors, with their graph, and leave `outputs` alone.

        Returns
        -------
        tuple of Tensor
            The results. A dict's values come in its order.

        See Also
        --------
        from_array

        Examples
        --------
        >>> y = torch.empty(2)
        >>> _ = Model(torch.nn.ReLU()).forward([torch.tensor([-1.0, 2.0])], [y])
        >>> y
        tensor([0., 2.])
        """
        tensors = _tensors(inputs, "inputs")
        targets = None if outputs is None else _tensors(outputs, "outputs")
        return load_model(self._archive, tensors[0].device).forward(tensors, targets, requires_grad)

    def persist(self) -> Model:
        """Send the model to the current cluster once, for any number of computes.

        The cluster keeps it, through the death of any worker, for as long as the returned Model or
        a result made with it exists. After ``client.restart()`` it is sent again, once. With no
        cluster there is nothing to send.

        Returns
        -------
        Model
            An equal model, to use in place of this one.

        Examples
        --------
        >>> model = Model(torch.nn.Linear(3, 3))
        >>> model.persist() == model
        True
        """
        return Model(persist(self._archive))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self._archive == other._archive

    def __hash__(self) -> int:
        return hash(self._archive)

    def __dask_tokenize__(self) -> str:
        return self.sha256

    def __repr__(self) -> str:
        size = format_bytes(len(self._archive.data))
        return f"<Model {self.name!r}: {self.format}, {size}, sha256 {self.sha256[:12]}>"


def _tensors(given: Any, role: str) -> list[torch.Tensor]:
    tensors = [given] if isinstance(given, torch.Tensor) else list(given)
    if not tensors or not all(isinstance(each, torch.Tensor) for each in tensors):
        raise TypeError(f"{role} must be a sequence of tensors. from_array makes one of an array.")
    return tensors
