"""Follows a file's nodes at one batch size, and turns them into constants and layers."""
