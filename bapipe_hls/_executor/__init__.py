"""Runs a plan's action lists. `executor` and `backend` serve every backend; the rest drives
generated kernels, on whichever devices it is given."""
