"""Layers as a few loop primitives over laid-out buffers, with reverse mode written once."""
