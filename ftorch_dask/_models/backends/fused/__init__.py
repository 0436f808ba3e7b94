"""The fused kernel: machine code for a model, compiled with llvmlite.

`columns` compiles a whole column model, and `convolutions` a stack of 2-D convolutions. Each is a
list of steps that run on a tile of samples, one in each SIMD lane. A step is an elementwise
expression, a matrix product or a lookup. `c_steps` prints a column model's steps as C.

To add an operation, give its ATen name an entry in one table:

- `functions.FUNCTIONS`, if it is elementwise. Write it with the operators of `ir.Term`.
- `layers.RULES`, if it can be built from elementwise functions and products, as a norm can.
- `composites.COMPOSITES`, if it is most easily written in other operations of torch.
- `indexing.LOOKUPS`, if it has an index that depends on the data.
- `lowering._MOVES`, if it only rearranges elements.

The tests then ask for a case of it in test_hard_rows.py.
"""
