"""The compiler's passes. `_fpga/compile.py` lists them in the order in which they run."""
