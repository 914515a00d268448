"""IREE as a target: compiled modules, whose weights are parameters in the store."""
