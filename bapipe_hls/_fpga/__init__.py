"""Primitives as programs for the engine, with their cycles, memories and resources."""
