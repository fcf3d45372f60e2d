"""Compiles the generated kernels for this machine, and runs them as devices."""
