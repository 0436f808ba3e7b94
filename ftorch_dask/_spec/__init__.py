"""Everything about a parameterization except its weights: variables, units and run options."""
