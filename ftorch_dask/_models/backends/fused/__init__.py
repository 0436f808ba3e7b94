"""The fused kernel: machine code for a model, compiled with llvmlite.

`columns` compiles a whole column model, and `convolutions` a stack of 2-D convolutions. Each is a
list of steps, elementwise or matrix products, that run on a tile of samples, one in each SIMD lane.

To add an operation, give its ATen name an entry in one table:

- `functions.FUNCTIONS`, if it is elementwise. Write it with the operators of `ir.Term`.
- `layers.RULES`, if it can be built from elementwise functions and products, as a norm can.
- `lowering._MOVES`, if it only rearranges elements.

The tests then ask for a case of it in test_hard_rows.py.
"""
