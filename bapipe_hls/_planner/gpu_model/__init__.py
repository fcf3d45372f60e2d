"""What stages cost on GPUs and CPUs, from a profile of every layer: estimated or measured."""
