"""A NumPy interpreter of primitives: the reference for `verify` and for golden vectors."""
