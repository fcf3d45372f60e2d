"""Each kind of layer as torch operators."""
