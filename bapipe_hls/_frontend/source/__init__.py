"""Prepares a file's nodes for tracing: their order, and what its exporter did to them."""
