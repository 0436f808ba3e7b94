"""A parameterization in forms that a Fortran model can run."""
