"""Machine code for a model, compiled with llvmlite: `columns` whole, and `convolutions` in stacks.

Both are lists of two kinds of step, elementwise and product, on a tile of SIMD vectors. `steps`
writes their code with `ir` and `functions`, and `records` lays out the tables that it reads.
"""
