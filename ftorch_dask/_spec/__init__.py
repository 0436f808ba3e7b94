"""Everything about a parameterization except its weights, and the packing that it describes."""
