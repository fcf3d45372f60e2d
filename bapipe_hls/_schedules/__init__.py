"""Who runs what, and in which order.

A `Placement` says which stage holds each run of layers. A `Schedule` orders each stage's passes.
Together they give every stage a list of actions, which the validator checks, the simulator times
and the backends execute.
"""
