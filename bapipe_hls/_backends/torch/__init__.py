"""Stages as torch modules, run by torch.distributed."""
