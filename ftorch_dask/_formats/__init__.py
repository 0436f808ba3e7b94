"""Models as bytes: TorchScript, exported programs, live modules and the model file."""
