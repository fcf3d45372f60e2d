"""`from_torch`: exports a torch module, and proves that the export trains as the module does."""

import importlib.util
from typing import Any

from bapipe_hls._errors import InputError
from bapipe_hls._frontend.model import Model


def from_torch(module: Any, example_inputs: Any) -> Model:
    """Makes a model of a `torch.nn.Module`, which is left as it was.

    `example_inputs` is a tensor, a tuple of them, or a dict of keyword arguments, with a batch of
    any size. Names, ties, `requires_grad` and `padding_idx` are kept, so that
    `module.load_state_dict(trainer.state_dict())` works.

    The model is run beside the module, and refused if its output, gradients or buffers differ.
    """
    for package in ("torch", "onnxscript"):
        if not importlib.util.find_spec(package):
            raise InputError(f"from_torch needs {package}: pip install 'bapipe-hls[torch]'")
    from bapipe_hls._from_torch.model import model_of

    return model_of(module, example_inputs)
