"""The host's side of a generated kernel. It needs only Python 3.10 and NumPy, to run on a board.

    manifest, packing       what a project tells the host, and how tensors lie in its messages
    stage                   drives one stage's kernel on any device
    board                   the queue and time-outs of a stage on a real board
    xrt, xrt_api, xclbin    Alveo cards
    zynq, agent, frames     Zynq and Kria boards, and the agent that runs on each

This package is private to bapipe-hls: the manifest's format is public, these names are not.
"""
