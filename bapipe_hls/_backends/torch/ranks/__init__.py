"""The processes of a run: how they start, take their tasks, and notice that one has died."""
