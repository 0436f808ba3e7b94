"""Reading from a Program where one sample can reach another."""

from __future__ import annotations

from ftorch_dask._program.program import Operation, Program, needed


def across_samples(program: Program) -> Operation | None:
    """Find the first operation behind the outputs that works along the batch axis.

    Its effect may cancel, as the batch's maximum does in a softmax. Slices along that axis are not
    followed, so finding none proves nothing.
    """
    behind = set(needed(program.operations, program.outputs, lambda each: False))
    found = [each for each in program.computing() if each in behind and _crosses(each, program)]
    return next((each for each in found if recurs(each)), found[0] if found else None)


def recurs(operation: Operation) -> bool:
    """Whether it is a recurrent layer, whose effect along the batch cannot cancel."""
    return operation.name == "mkldnn_rnn_layer"


def _crosses(operation: Operation, program: Program) -> bool:
    axes, args = program.batch_axes, operation.args
    batched = [x for x in operation.reads if axes.get(x) and x.storage in program.varying]
    if not batched or not operation.results:
        return False
    x = batched[0]
    if recurs(operation) or (operation.name == "native_batch_norm" and args["training"]):
        return 0 in axes[x]
    dims = args.get("dim", args.get("dims")) if args.get("self") == x else None
    along = {dim % len(x.shape) for dim in ([dims] if isinstance(dims, int) else dims or ())}
    return len(axes.get(operation.results[0], ())) != 1 or not along.isdisjoint(axes[x])
