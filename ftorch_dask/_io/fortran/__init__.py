"""A column model as source that a Fortran host compiles, and that needs no libtorch.

`scheme` records all that is done to the arguments as one Program, and `source` writes the files.
They are the templates in this folder, around the steps that the fused kernel prints as C.
"""
