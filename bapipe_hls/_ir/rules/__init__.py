"""The rules that turn each kind of layer into primitives."""
