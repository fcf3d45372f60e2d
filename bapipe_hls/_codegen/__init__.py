"""The HLS project: made in memory as named files, then written out or compiled.

Start at `project.py`. The emulator needs only `sources.py` and `manifest.py`.
"""
