"""Measures layers and links for the planner, as `bapipe profile` does."""
