"""The HLS project: made in memory as named files, then written out or compiled."""
