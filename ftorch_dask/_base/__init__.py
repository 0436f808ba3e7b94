"""The spec, tensors, devices and configuration: what every other layer is written in."""
