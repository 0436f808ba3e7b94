"""Models as bytes: TorchScript, exported programs and live modules."""
