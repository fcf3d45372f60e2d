"""The planner: from a model, a cluster and a recipe to the fastest plan that fits.

planning.py     `plan()`: checks the options, and runs the search
search/         chooses the workers, the cuts, the schedule and the micro-batch size
cost_model.py   what the search asks about a model, on any kind of device
fpga_model/     the answers for FPGAs, from the compiler's cycle and resource counts
gpu_model/      the answers for GPUs and CPUs, from a roofline or a profile
execution.py    the decisions, and the exact timeline that follows from them
plan.py         the public `Plan`; `simulation.py` gives its figures
plan_file/      writes a plan, reads it back, and fits it again if the costs have moved
"""
