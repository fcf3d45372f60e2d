"""The intermediate representation (IR): layers as loop nests over buffers, and reverse mode.

Read `views.py` and `primitive.py` first. `rules/` turns each kind of layer into primitives with the
helpers in `builder.py`, and `backward.py` differentiates them. docs/compiler.md has an example.
"""
