"""The public `Trainer`. It takes users' arrays and paths, and passes them to a `TrainingRun`."""

import sys
import warnings
from pathlib import Path
from typing import Any, Self

from bapipe_hls._files import PathLike
from bapipe_hls._graph.weights import Floats
from bapipe_hls._planner.plan import Plan
from bapipe_hls._training.checkpoint import read_checkpoint
from bapipe_hls._training.data import checked_batch, checked_inputs
from bapipe_hls._training.run import TrainingRun


class Trainer:
    """Trains a plan's model on its kernels, starting from the weights in the model's file.

    `backend="emu"` compiles the generated C++ for this machine; `"xrt"` and `"pynq"` run the
    bitstreams of the project in `build`, and wait at most `timeout` seconds for a board.
    `"torch"` runs the stages on GPUs or CPUs, and with `bf16` under autocast.

    `weight_decay` defaults to torch's for the plan's optimizer, and `seed`, which sets the dropout
    masks, to 0. Unless they are given, a checkpoint that is loaded brings its own. With `reinit`,
    it starts from fresh weights instead, which `seed` sets too. `trace` allows `save_trace`. Use it
    in a `with` block.
    """

    def __init__(
        self,
        plan: Plan,
        backend: str | None = None,
        *,
        lr: float,
        weight_decay: float | None = None,
        seed: int | None = None,
        reinit: bool = False,
        bf16: bool = False,
        build: PathLike | None = None,
        timeout: float | None = None,
        trace: bool = False,
    ) -> None:
        self._run = TrainingRun(
            plan,
            backend,
            lr=lr,
            weight_decay=weight_decay,
            seed=seed,
            reinit=reinit,
            bf16=bf16,
            build=build,
            timeout=timeout,
            trace=trace,
        )
        self._run.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the stages and frees them. Weights that were not saved are gone."""
        self._run.close()

    @property
    def steps(self) -> int:
        """How many updates the weights have had, counting those before a checkpoint."""
        return self._run.steps

    def step(self, x: Any, y: Any, lr: float | None = None) -> float:
        """One update from one batch. Returns the batch's mean loss before the update.

        `x` and `y` are NumPy arrays or torch tensors; with several inputs, `x` is a tuple of them
        or maps their names to them. The batch may be shorter than the plan's. `lr` holds for this
        step only.
        """
        return self._run.step(checked_batch(self._run.graph, self._run.loss, x, y), lr)

    def predict(self, x: Any) -> Floats:
        """The model's output for any number of samples, without dropout and with BatchNorm's
        running statistics. A trailing Softmax is applied, as in the ONNX file."""
        return self._run.predict(checked_inputs(self._run.graph, x))

    def state_dict(self) -> dict[str, Any]:
        """The stored tensors by their ONNX names; or, after `from_torch`, the module's whole state.

        They are torch tensors if the program has imported torch, and NumPy arrays otherwise.
        """
        state, torch = self._run.state_dict(), sys.modules.get("torch")
        return {name: torch.from_numpy(x) for name, x in state.items()} if torch else state

    def save(self, path: PathLike) -> None:
        """Writes the model's own ONNX graph with the trained values, and past 2 GB a side file."""
        self._run.save_model(Path(path))

    def save_checkpoint(self, folder: PathLike) -> None:
        """Replaces the folder's checkpoint with the weights, statistics, optimizer and step.

        No other run can write there until this Trainer is closed.
        """
        self._run.save_checkpoint(Path(folder))

    def load_checkpoint(self, folder: PathLike) -> None:
        """Goes on from the folder's checkpoint, which may come from any plan and backend that
        train the same model in the same way.

        It warns if this Trainer was given another learning rate, weight decay or seed.
        """
        checkpoint = read_checkpoint(Path(folder), self._run.graph)
        for notice in self._run.restore(checkpoint, Path(folder)):
            warnings.warn(notice[0].upper() + notice[1:], stacklevel=2)

    def save_trace(self, path: PathLike) -> None:
        """Writes the latest step's measured timeline. Call it right after that step."""
        self._run.save_trace(Path(path))
