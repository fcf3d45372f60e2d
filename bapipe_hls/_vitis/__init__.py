"""Runs AMD's tools on a project, and sets their reports beside the estimates."""
