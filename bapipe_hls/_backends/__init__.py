"""Where a plan runs: on emulated kernels, on boards, or on torch."""
