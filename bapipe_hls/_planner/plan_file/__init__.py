"""The plan file: its keys, and how it is written, read and brought up to date."""
