"""Rigs: stand-ins for boards, which run emulated kernels under the real XRT or pynq."""
