"""The search for the fastest plan. Start reading at `explorer.explore`."""
