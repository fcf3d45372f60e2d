"""A model as times and sizes for each layer: estimated, measured, or read from PipeDream."""
