"""Training a plan. Start with `run`, which holds the state, and `fit`, which is the loop."""
