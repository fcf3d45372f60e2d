"""How a model is trained: its batch, number format, loss and optimizer."""
