"""Devices, the clusters that users make of them, and the files that describe both."""
