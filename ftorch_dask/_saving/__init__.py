"""What a parameterization writes: a model that can be stored, and plain TorchScript for Fortran."""
