"""The state of all stages, by the model's own parameter names."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from bapipe_hls._executor.backend import Tensors
from bapipe_hls._executor.stage_threads import StageThreads
from bapipe_hls._recipe.registry import OPTIMIZERS
from bapipe_hls._schedules.registry import SCHEDULES
from bapipe_host.manifest import Manifest
from bapipe_host.packing import Array, CopyMap
from bapipe_host.stage import StageImages

_Held = Iterable[tuple[CopyMap, Array]]


def _summed(copies: _Held) -> dict[str, Array]:
    """For each parameter, in its own shape, the sum over its copies."""
    totals: dict[str, Array] = {}
    for mapped, held in copies:
        if mapped.copy.name not in totals:
            totals[mapped.copy.name] = np.zeros(mapped.copy.shape, np.float32)
        totals[mapped.copy.name].reshape(-1)[mapped.origins] += held
    return totals


def _laid_over(tensors: dict[str, Array], copies: _Held) -> dict[str, Array]:
    for mapped, held in copies:
        tensors[mapped.copy.name].reshape(-1)[mapped.origins] = held
    return tensors


class StageStates:
    def __init__(self, manifest: Manifest, threads: StageThreads) -> None:
        self._threads, self._moments = threads, len(OPTIMIZERS[manifest.optimizer].moments)
        self._images = list(map(StageImages, manifest.stages))
        self._loaded: Tensors = {}
        self._uses = _summed((x, np.ones(())) for stage in self._images for x in stage.trained)
        self._has_ties = any(count.max() > 1 for count in self._uses.values())
        self._replicated = SCHEDULES[manifest.schedule].replicates
        # Replicas, and the calls of one BatchNorm, each move a copy of the running statistics.
        moving = [[x for x in stage.copies if x.copy.momentum != 1] for stage in self._images]
        counts = _summed((x, np.ones(())) for own in moving for x in own)
        self._unmerged = [[x for x in own if counts[x.copy.name].max() > 1] for own in moving]
        self._momenta = {x.copy.name: x.copy.momentum for own in self._unmerged for x in own}
        self._merged: Tensors = {}  # what those copies hold between steps

    def _each(self, action: str, message: Callable[[int], Array] | None = None) -> list[Array]:
        drivers = self._threads.drivers
        return self._threads.run(
            lambda i, _: drivers[i].run(action, message(i) if message else None)
        )

    def _trained(self, pools: Iterable[Array]) -> Iterator[tuple[CopyMap, Array]]:
        for stage, pool in zip(self._images, pools, strict=True):
            yield from ((mapped, mapped.take(pool)) for mapped in stage.trained)

    def load(self, values: Tensors, moments: Sequence[Tensors] = ()) -> None:
        self._loaded = values
        self._merged = {
            name: np.array(values[name], np.float32, order="C") for name in self._momenta
        }
        self._each("load", lambda index: self._images[index].image(values, moments))

    def values(self) -> dict[str, Array]:
        """What no layer reads, such as the rest of a sliced table, stays as it was loaded."""
        loaded = {name: np.array(x, np.float32, order="C") for name, x in self._loaded.items()}
        stored = zip(self._images, self._each("store"), strict=True)
        return _laid_over(loaded, ((x, x.take(image)) for s, image in stored for x in s.copies))

    def moments(self) -> list[dict[str, Array]]:
        stored = list(zip(self._images, self._each("store"), strict=True))
        return [
            _laid_over(
                {name: np.zeros_like(count) for name, count in self._uses.items()},
                self._trained(stage.moment(image, number) for stage, image in stored),
            )
            for number in range(self._moments)
        ]

    def gradients(self) -> dict[str, Array]:
        return _summed(self._trained(self._each("store_gradients")))

    def set_gradients(self, gradients: Tensors) -> None:
        def pool(index: int) -> Array:
            message = self._images[index].blank_message("load_gradients")
            for mapped in self._images[index].trained:
                mapped.put(message, gradients[mapped.copy.name])
            return message

        self._each("load_gradients", pool)

    def share_tied_gradients(self) -> None:
        if self._has_ties:
            self.set_gradients(self.gradients())

    def _merge_statistics(self, runs: Sequence[int]) -> None:
        """Gives every copy of a running statistic what one BatchNorm would have had after all the
        step's micro-batches, in order. `runs` counts those that each stage has run.

        All copies began alike. Each has worn that start down over its stage's micro-batches, and
        added what its own call of the BatchNorm saw in them.
        """
        if not self._momenta:
            return
        stored = self._each("store")
        merged = {name: x.astype(float) for name, x in self._merged.items()}
        for stages in [[i] for i in range(len(runs))] if self._replicated else [range(len(runs))]:
            left = {name: momentum ** runs[stages[0]] for name, momentum in self._momenta.items()}
            merged = {name: left[name] * x for name, x in merged.items()}
            for index, mapped in ((i, x) for i in stages for x in self._unmerged[i]):
                name = mapped.copy.name
                start = left[name] * self._merged[name].ravel()[mapped.origins].astype(float)
                merged[name].reshape(-1)[mapped.origins] += mapped.take(stored[index]) - start

        def overwritten(index: int) -> Array:
            for mapped in self._unmerged[index]:
                mapped.put(stored[index], self._merged[mapped.copy.name])
            return stored[index]

        self._merged = {name: x.astype(np.float32) for name, x in merged.items()}
        self._each("load", overwritten)
