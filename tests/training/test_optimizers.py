import numpy as np
import pytest
import torch

import bapipe_hls as bp
from bapipe_hls._recipe.registry import OPTIMIZERS
from support.designs import forced_plan

TORCH = {
    "sgd": torch.optim.SGD,
    "momentum": lambda *given, **options: torch.optim.SGD(*given, momentum=0.9, **options),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


@pytest.mark.parametrize("weight_decay", [None, 0.1])
@pytest.mark.parametrize("name", TORCH)
def test_given_gradients_update_as_in_torch(name, weight_decay, mlp_file):
    plan = forced_plan(bp.load(mlp_file), 2, 2, optimizer=name)
    random = np.random.default_rng(0)
    with bp.Trainer(plan, lr=0.01, weight_decay=weight_decay) as trainer:
        weights = {key: value.clone() for key, value in trainer.state_dict().items()}
        options = {} if weight_decay is None else {"weight_decay": weight_decay}
        optimizer = TORCH[name](weights.values(), lr=0.01, **options)
        for step in range(1, 11):
            lr = optimizer.param_groups[0]["lr"] = 0.1 / step
            for value in weights.values():
                scales = 10.0 ** random.integers(-9, 1, value.shape)
                value.grad = torch.tensor(random.normal(0, scales), dtype=torch.float32)
            trainer._pipeline.set_gradients({key: v.grad.numpy() for key, v in weights.items()})
            trainer._pipeline.update(OPTIMIZERS[name].scalars(lr, trainer._weight_decay, step))
            optimizer.step()
        torch.testing.assert_close(trainer.state_dict(), weights, rtol=0, atol=1e-6)
