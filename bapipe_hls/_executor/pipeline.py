"""The two-phase training step over all stages: the Backend of every kind of kernel.

`accumulate` leaves gradients and pending statistics in the kernels and changes nothing lasting.
`update` commits them. Not calling it discards them.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from bapipe_hls._executor.backend import Prediction, Report, Tensors
from bapipe_hls._executor.batch import Batch, micro_batches_in
from bapipe_hls._executor.executor import Links, Walk
from bapipe_hls._executor.peers import Peers
from bapipe_hls._executor.stage_threads import Place, StageThreads
from bapipe_hls._executor.state import StageStates
from bapipe_hls._fpga.passes.routines import PASSES
from bapipe_hls._recipe.registry import LOSSES, OPTIMIZERS
from bapipe_hls._schedules.actions import Action, Kind, micro_batches_of, with_transfers
from bapipe_hls._schedules.simulator import HOST, Event
from bapipe_host.manifest import Manifest
from bapipe_host.packing import Array, put_samples, window
from bapipe_host.stage import StageDriver, Times


def _flagged(messages: Sequence[Array]) -> list[int]:
    """A report and an update end in a flag: infinity or NaN has turned up since `clear`."""
    return [index for index, message in enumerate(messages) if message[-1]]


class Pipeline(StageStates):
    """`held` is what the devices need kept open. It is closed with the pipeline."""

    def __init__(
        self,
        manifest: Manifest,
        devices: Sequence[Place],
        peers: Peers | None = None,
        held: ExitStack | None = None,
    ) -> None:
        super().__init__(manifest, StageThreads(manifest, devices, peers))
        self.samples = manifest.batch // manifest.micro_batches
        self.writes_files = peers is None or peers.rank.number == 0
        self._manifest, self._ports, self._peers, self._held = manifest, manifest.ports, peers, held
        has_streams = any(stage.receivers for stage in manifest.stages)
        # In rounds, so that a fast stage cannot fill memory ahead of a slow one.
        self._per_round = manifest.micro_batches if has_streams else 16 * len(devices)
        self._actions = [
            [Action(Kind(action.kind), action.micro_batch) for action in stage.schedule]
            for stage in manifest.stages
        ]
        self._ran = [0] * len(devices)  # each stage's micro-batches in the latest step
        self._step_start = time.perf_counter()

    def close(self) -> None:
        self._threads.close()
        if self._held:
            self._held.close()

    def in_any_process(self, flag: bool) -> bool:
        return any(self._peers.exchange(b"1" * flag)) if self._peers else flag

    def events(self) -> list[Event]:
        drivers = self._threads.drivers
        logs = self._threads.run(lambda index, _: logged_times(drivers[index], self._step_start))
        return measured_events(self._manifest, logs, self._replicated)

    def accumulate(self, batch: Batch, seed: int) -> Report:
        """Micro-batches that a short batch does not reach are left out."""
        self._step_start = time.perf_counter()
        port = self._manifest.batchnorm
        weights = LOSSES[self._manifest.loss].target_weights(batch.targets)
        runs = micro_batches_in(len(batch), self.samples, port is not None and port.needs_pairs)
        count, parts = len(runs), [(batch[run], weights[run]) for run in runs]
        lists = [[x for x in actions if x.micro_batch < count] for actions in self._actions]
        self._ran = [len(micro_batches_of(actions)) for actions in lists]
        submit = partial(self._submit, parts, seed)

        def run(index: int, links: Links) -> Array:
            stage = self._threads.drivers[index]
            stage.run("clear")
            stage.listen(("forward", "backward"), count)
            walk = Walk(index, links, partial(submit, index), stage.collect)
            walk.run(lists[index], self._threads.feeders.get(index))
            return stage.run("report")

        reports = self._threads.run(run)
        return Report(sum(float(report[0]) for report in reports), _flagged(reports))

    def _submit(
        self,
        parts: Sequence[tuple[Batch, Array]],
        seed: int,
        index: int,
        kind: Kind,
        micro_batch: int,
        sent: Array | None,
    ) -> None:
        """`parts` are the micro-batches, each with its targets' weights."""
        message = sent
        is_first, is_last = (self._replicated or index == end for end in (0, len(self._images) - 1))
        if kind is Kind.FORWARD and (is_first or is_last):
            part, weights = parts[micro_batch]
            message = self._images[index].blank_message("forward")
            if is_first:
                for name, placement in self._ports.training_inputs.items():
                    put_samples(message, placement, part.inputs[name])
                if port := self._manifest.batchnorm:
                    window(message, port.shares)[: len(part)] = 1 / len(part)
            elif sent is not None:
                message[: len(sent)] = sent
            if is_last:
                put_samples(message, self._ports.targets, part.targets)
                put_samples(message, self._ports.target_weights, weights)
                window(message, self._ports.target_weights)[len(part) :] = 0
        self._threads.drivers[index].submit(kind.value, message, micro_batch, seed)

    def step_optimizer(self, lr: float, weight_decay: float, step: int) -> list[int]:
        return self.update(OPTIMIZERS[self._manifest.optimizer].scalars(lr, weight_decay, step))

    def update(self, scalars: Sequence[float]) -> list[int]:
        """Returns the stages in which the update overflowed."""

        def message(index: int) -> Array:
            values = self._images[index].blank_message("update")
            values[: len(scalars)] = scalars
            return values

        overflowed = _flagged(self._each("update", message))
        self._merge_statistics(self._ran)
        return overflowed

    def infer(self, inputs: Tensors) -> Prediction:
        self._each("clear")
        return Prediction(self.predict(inputs), _flagged(self._each("report")))

    def predict(self, inputs: Tensors) -> Array:
        total, placement = len(next(iter(inputs.values()))), self._ports.prediction
        last = 0 if self._replicated else len(self._images) - 1
        runs = micro_batches_in(total, self.samples)
        none = np.empty((0, *placement.shape[1:]), np.float32)

        def submit(index: int, _: Kind, micro_batch: int, message: Array | None) -> None:
            stage = self._threads.drivers[index]
            if index == 0:
                message = self._images[0].blank_message("predict")
                for name, place in self._ports.prediction_inputs.items():
                    put_samples(message, place, inputs[name][runs[micro_batch]])
            slot = micro_batch % self._per_round if stage.manifest.receivers else 0
            stage.submit("predict", message, slot)

        def run(passes: list[Action], index: int, links: Links) -> Array:
            stage, outputs = self._threads.drivers[index], [none]

            def collect() -> Array:
                result = stage.collect()
                if index == last:
                    outputs.append(window(result, placement))
                return result

            actions = list(with_transfers(passes, index, last + 1)) if index <= last else []
            stage.listen(("predict",), len(passes))
            Walk(index, links, partial(submit, index), collect).run(
                actions, self._threads.feeders.get(index)
            )
            return np.concatenate(outputs)

        passes = [Action(Kind.FORWARD, m) for m in range(len(runs))]
        starts = range(0, len(passes), self._per_round)
        rounds = (
            self._threads.run(partial(run, passes[at : at + self._per_round])) for at in starts
        )
        return np.concatenate([none, *(results[last] for results in rounds)])[:total]


_MESSAGES = {"forward": ("activation", 1), "backward": ("gradient", -1)}  # and their direction


def logged_times(driver: StageDriver, start: float) -> Array:
    """For each row of the action table, its Times from `start`; NaN if it has not run since."""
    never = Times(*[np.nan] * len(Times._fields))
    times: Array = np.array([driver.log.get(action, never) for action in driver.manifest.actions])
    times -= start
    times[times[:, -1] < 0] = np.nan
    return times


def measured_events(manifest: Manifest, logs: Sequence[Array], replicated: bool) -> list[Event]:
    events = []
    for index, (stage, log) in enumerate(zip(manifest.stages, logs, strict=True)):
        others = () if replicated else range(len(manifest.stages))
        relayed = set(others) - {receiver.sender for receiver in stage.receivers}
        for action, row in zip(stage.actions, log.tolist(), strict=True):
            times = Times(*row)
            if np.isnan(times.started) or action.name == "predict":
                continue
            micro_batch = action.micro_batch if action.name in PASSES else None
            events.append(Event(action.name, micro_batch, index, None, *times[2:4]))
            if action.name in _MESSAGES and times.offered < times.started:  # a board
                events += _transfers(events[-1], times, relayed, action.values_in > 0)
    return events


def _transfers(call: Event, times: Times, relayed: set[int], takes: bool) -> Iterator[Event]:
    """A message through the host is two hops: down from one board, and up to the next."""
    name, direction = _MESSAGES[call.name]
    sender, receiver = call.stage - direction, call.stage + direction
    if takes:
        name_in, source = (name, sender) if sender in relayed else ("input", HOST)
        yield Event(name_in, call.micro_batch, call.stage, source, times.offered, times.uploaded)
    if receiver in relayed:
        yield Event(name, call.micro_batch, receiver, call.stage, times.finished, times.downloaded)
