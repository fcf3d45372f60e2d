"""`bapipe verify`, which checks a plan's kernels without AMD's tools. Start at `verify.py`."""
