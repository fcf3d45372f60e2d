"""Connects a plan's stages to Alveo cards and PYNQ boards."""
