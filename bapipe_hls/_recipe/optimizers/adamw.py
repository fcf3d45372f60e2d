"""Adam with its weight decay apart from the gradient, as torch.optim.AdamW."""

from bapipe_hls._recipe.optimizers.adam import Adam

OPTIMIZER = Adam(weight_decay=0.01, decoupled_weight_decay=True)
