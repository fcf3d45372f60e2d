"""The compiler from primitives to the engine's instructions. Start at `compile.py`."""
