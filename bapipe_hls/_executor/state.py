"""Loads and reads the kernels' state, by the model's own parameter names.

The host also does here what kernels cannot do among themselves: it exchanges the gradients of tied
and replicated parameters, and takes the norm of all gradients.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import zip_longest

import numpy as np

from bapipe_hls._executor.backend import Piece, Tensors, overlaid, summed
from bapipe_hls._executor.exchange import Exchange, sum_of_squares
from bapipe_hls._executor.stage_threads import StageThreads
from bapipe_hls._recipe.registry import OPTIMIZERS
from bapipe_hls._recipe.settings import Settings
from bapipe_host.manifest import Manifest
from bapipe_host.packing import Array, CopyMap
from bapipe_host.stage import StageImages

_Copies = Sequence[Sequence[CopyMap]]  # for each stage


def _pieces(copies: _Copies, messages: Iterable[Array]) -> Iterator[Piece]:
    """What those copies hold, in a message from each stage."""
    for own, message in zip(copies, messages, strict=True):
        yield from (Piece(x.copy, x.origins, x.take(message)) for x in own)


class KernelState:
    """The half of the kernels' `Backend` that moves state. `KernelBackend` adds the passes."""

    def __init__(self, manifest: Manifest, threads: StageThreads) -> None:
        self._threads, self._optimizer = threads, OPTIMIZERS[manifest.optimizer]
        self._images = list(map(StageImages, manifest.stages))
        self._loaded: Tensors = {}
        self._trained = [stage.trained for stage in self._images]
        self._shapes = {x.copy.name: x.copy.shape for own in self._trained for x in own}
        self._exchange = Exchange(self._images, threads.send_ahead)
        self._unshared = 0  # the micro-batches that have run since the latest exchange

    def _on_all(
        self,
        action: str,
        message: Callable[[int], Array] | None = None,
        only: Container[int] | None = None,
    ) -> list[Array]:
        """Runs one action in every stage or `only` in those, with `message(stage)`, and returns
        their answers."""

        def answer(stage: int, _: object) -> Array:
            if only is not None and stage not in only:
                return np.zeros(0, np.float32)
            self._threads.finish_uploads(stage)
            return self._threads.drivers[stage].run(action, message(stage) if message else None)

        return self._threads.run(answer)

    def load(self, values: Tensors, moments: Sequence[Tensors] = ()) -> None:
        self._loaded, self._unshared = values, 0
        self._exchange.loaded(values)
        self._on_all("load", lambda stage: self._images[stage].image(values, moments))

    def values(self) -> dict[str, Array]:
        copies = [stage.copies for stage in self._images]
        return overlaid(self._loaded, _pieces(copies, self._on_all("store")))

    def moments(self) -> list[dict[str, Array]]:
        stored = list(zip(self._images, self._on_all("store"), strict=True))
        zeros = {name: np.zeros(shape, np.float32) for name, shape in self._shapes.items()}
        return [
            overlaid(zeros, _pieces(self._trained, (x.moment(image, n) for x, image in stored)))
            for n in range(len(self._optimizer.moments))
        ]

    def gradients(self) -> dict[str, Array]:
        return summed(_pieces(self._trained, self._on_all("store_gradients")))

    def set_gradients(self, gradients: Tensors) -> None:
        """Gives every copy of each trained parameter that gradient, in place of their sum."""
        self.share_tied_gradients()  # for the running statistics

        def message(stage: int) -> Array:
            pool = self._images[stage].blank_message("load_gradients")
            for mapped in self._trained[stage]:
                mapped.put(pool, gradients[mapped.copy.name])
            return pool

        self._on_all("load_gradients", message)
        self._exchange.given(gradients)

    def share_tied_gradients(self) -> None:
        """It also merges the pending statistics of each BatchNorm that has several copies."""
        micro_batches, self._unshared = self._unshared, 0
        if micro_batches and (holders := self._exchange.holders):
            if self._threads.has_peers:
                self._gather_stores()
            replies = self._exchange.replies(micro_batches)
            self._on_all("load_shared", replies.__getitem__, holders)

    def _gather_stores(self) -> None:
        """Takes what the stages of the other processes have stored."""
        exchange, nothing = self._exchange, np.zeros(0, np.float32)
        by_stage = [exchange.runs_of(stage) for stage in range(len(self._images))]
        for runs in zip_longest(*by_stage):
            own = [exchange.stored.get(x, nothing) for x in enumerate(runs)]
            for stage, message in enumerate(self._threads.gathered(own)):
                if message.size and stage not in self._threads.drivers:
                    exchange.take(stage, runs[stage], message)

    def _gradient_norm(self) -> float:
        """Each kernel sums the squares of the gradients that it does not share."""
        answers = self._threads.call_briefly("sum_squares", lambda _: None)
        squares = sum(float(x.sum(dtype=float)) for x in answers)
        if math.isfinite(squares):
            return math.sqrt(squares + self._exchange.squares())
        # They are too large for float32. Every copy of a value has its whole gradient by now.
        zeros = {name: np.zeros(shape, np.float32) for name, shape in self._shapes.items()}
        pieces = _pieces(self._trained, self._on_all("store_gradients"))
        return math.sqrt(sum_of_squares(overlaid(zeros, pieces).values()))

    def _send_scalars(self, action: str, scalars: Sequence[float]) -> list[Array]:
        def message(stage: int) -> Array:
            values = self._images[stage].blank_message(action)
            values[: len(scalars)] = scalars
            return values

        return self._threads.call_briefly(action, message)

    def update(self, lr: float, weight_decay: float, step: int, settings: Settings) -> list[Array]:
        """Clips and updates. Returns each stage's answer."""
        self._exchange.updated()
        if settings.clip_norm and (factor := settings.clipping_factor(self._gradient_norm())) < 1:
            self._send_scalars("scale_gradients", [factor])
        optimizer = self._optimizer.tuned(settings)
        scalars = optimizer.scalars(lr, weight_decay, step)
        groups = {name: settings.group_of(name) for name in self._shapes}
        rates = {
            (scale, decays): optimizer.scalars(lr * scale, weight_decay * decays, step)[:2]
            for scale, decays in set(groups.values())
        }
        if all(own == scalars[:2] for own in rates.values()):
            return self._send_scalars("update", scalars)

        def message(stage: int) -> Array:
            values = self._images[stage].blank_message("update_groups")
            values[: len(scalars)] = scalars
            for number, pool in enumerate(self._images[stage].rates(values)):
                for mapped in self._trained[stage]:
                    mapped.fill(pool, rates[groups[mapped.copy.name]][number])
            return values

        return self._on_all("update_groups", message)
