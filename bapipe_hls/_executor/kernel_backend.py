"""The `Backend` for generated kernels, whether they run in emulation, on boards or as a reference.

It knows a plan only by its manifest and its loss. It fills each stage's messages from the batch,
and has an `Executor` follow each stage's action list on a thread of its own.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from bapipe_hls._executor.backend import CONTENTS, Prediction, Report, Tensors
from bapipe_hls._executor.batch import Batch, micro_batches_in
from bapipe_hls._executor.executor import Executor, Pending, Transport, truncated
from bapipe_hls._executor.peers import Peers
from bapipe_hls._executor.receivers import start_receivers
from bapipe_hls._executor.stage_threads import DeviceOrRank, StageThreads
from bapipe_hls._executor.state import KernelState
from bapipe_hls._fpga.stage import ON_REQUEST, SHARING
from bapipe_hls._recipe.losses import Loss
from bapipe_hls._recipe.settings import DEFAULTS, Settings
from bapipe_hls._schedules.actions import (
    COMPUTE,
    PASS_OF,
    RECEIVES,
    TRANSFERS,
    Action,
    Kind,
    transfer_edge,
    with_stores,
)
from bapipe_hls._schedules.placement import Placement, Replica
from bapipe_hls._schedules.registry import DATA_PARALLEL
from bapipe_hls._schedules.simulator import EXCHANGE, HOST, Event
from bapipe_host.manifest import Manifest
from bapipe_host.packing import Array, put_samples, window
from bapipe_host.stage import StageDriver, Times

_PREDICTIONS_PER_STAGE = 16  # micro-batches in one round of prediction, where the host relays them


class _MicroBatch(NamedTuple):
    samples: Batch  # with the targets that the loss sends
    target_weights: Array
    smoothing: Array | None


def _non_finite_stages(answers: Sequence[Array]) -> list[int]:
    """A `report` and an `update` end in a flag: infinity or NaN has turned up since `clear`."""
    return [stage for stage, answer in enumerate(answers) if answer[-1]]


def restore_step(manifest: Manifest) -> tuple[Placement, list[list[Action]]]:
    """The placement and the action lists that a manifest stores."""
    replicas: dict[int, list[Replica]] = {}
    for index, stage in enumerate(manifest.stages):
        for run in stage.runs:
            replicas.setdefault(run.number, []).append(Replica(index, tuple(stage.micro_batches)))
    placement = Placement(tuple(tuple(replicas[run]) for run in sorted(replicas)))
    return placement, [
        [placement.action(Kind(x.kind), x.micro_batch, x.run) for x in stage.schedule]
        for stage in manifest.stages
    ]


class KernelBackend(KernelState):
    """`devices` has each stage's device, or the rank among `peers` of the process that has it.

    `held` is what the devices need kept open. It is closed with this object.
    """

    def __init__(
        self,
        manifest: Manifest,
        devices: Sequence[DeviceOrRank],
        loss: Loss,
        peers: Peers | None = None,
        held: ExitStack | None = None,
    ) -> None:
        self._placement, self._actions = restore_step(manifest)
        # Messages over stream links, and within a stage, go straight to an inbox in its DRAM.
        direct = {(x.sender, i) for i, s in enumerate(manifest.stages) for x in s.receivers}
        direct |= {(sender, to) for sender, to in self._placement.edges if sender == to}
        self._relayed = [edge for edge in self._placement.edges if edge not in direct]
        super().__init__(manifest, StageThreads(manifest, devices, self._relayed, peers))
        self.manifest, self._peers, self._held, self._loss = manifest, peers, held, loss
        self.samples = manifest.batch // manifest.micro_batches  # in a micro-batch
        self.writes_files = peers is None or peers.rank.number == 0
        # Prediction goes in rounds, so that a fast stage cannot fill memory ahead of a slow one. A
        # stage has inboxes for its own micro-batches of one step.
        relayed_round = _PREDICTIONS_PER_STAGE * len(devices)
        inboxes = min(len(stage.micro_batches) for stage in manifest.stages)
        self._per_round = inboxes if direct else relayed_round
        self._step_start = time.perf_counter()

    def close(self) -> None:
        self._threads.close()
        self._exchange.close()
        if self._held:
            self._held.close()

    def in_any_process(self, flag: bool) -> bool:
        return any(self._peers.exchange(b"1" * flag)) if self._peers else flag

    def accumulate(self, batch: Batch, seed: int, settings: Settings = DEFAULTS) -> Report:
        self._step_start = time.perf_counter()
        targets, weights, smoothing = self._loss.sent(batch.targets, settings)
        batch = Batch(batch.inputs, targets)
        needs_pairs = bool(self.manifest.batchnorm and self.manifest.batchnorm.needs_pairs)
        slices = micro_batches_in(len(batch), self.samples, needs_pairs)
        micro_batches = [_MicroBatch(batch[own], weights[own], smoothing) for own in slices]
        lists = self._actions
        if len(slices) < self.manifest.micro_batches:
            lists = [truncated(actions, len(slices)) for actions in lists]
        self._unshared = 0
        self._exchange.begin_step()

        def run_stage(stage: int, transport: Transport[Array]) -> Array:
            driver = self._threads.drivers[stage]
            self._threads.finish_uploads(stage)  # of a step that was discarded
            driver.run("clear")  # it finds a bad cable before any receiver is left waiting on it
            await_message = start_receivers(driver, self._threads.listeners[stage], lists[stage])

            def collect_shared(run: int) -> Array:
                self._exchange.take(stage, run, message := driver.collect())
                return message

            def start_pass(action: Action, message: Array | None) -> Pending[Array]:
                if action.kind is Kind.STORE_SHARED:
                    driver.submit(action.kind.value, run=action.run)
                    return partial(collect_shared, action.run)
                if action.kind is Kind.FORWARD:
                    data = micro_batches[action.micro_batch]
                    message = self._with_data(stage, action, message, data)
                await_message(action)
                driver.submit(action.kind.value, message, action.micro_batch, seed, action.run)
                return driver.collect

            actions = with_stores(lists[stage], self._exchange.runs_of(stage))
            Executor(start_pass, transport).run(actions, self._threads.feeders.get(stage))
            return driver.run("report")

        reports = self._threads.run(run_stage)
        self._unshared = len(slices)
        return Report(sum(float(report[0]) for report in reports), _non_finite_stages(reports))

    def _with_data(
        self, stage: int, forward: Action, received: Array | None, micro_batch: _MicroBatch
    ) -> Array | None:
        """A forward pass's message. The host adds to it at the two ends of the model, and where
        running statistics must decay over the micro-batches of other replicas."""
        is_first, is_last = forward.run == 0, forward.run == len(self._placement.runs) - 1
        own = self.manifest.stages[stage]
        run = next(x for x in own.runs if x.number == forward.run)
        if not is_first and not is_last and not run.momenta:
            return received
        samples, ports = micro_batch.samples, self.manifest.ports
        message = whole = self._images[stage].blank_message("forward", forward.run)
        if received is not None:
            whole[: len(received)], message = received, whole[len(received) :]
        if run.momenta:
            before = [m for m in own.micro_batches if m < forward.micro_batch]
            skipped = forward.micro_batch - before[-1] - 1 if before else 0
            message[run.decay_offset :][: len(run.momenta)] = np.power(run.momenta, skipped)
        if is_first:
            for name, layout in ports.training_inputs.items():
                put_samples(message, layout, samples.inputs[name])
            if self.manifest.batchnorm:
                window(message, self.manifest.batchnorm.shares)[: len(samples)] = 1 / len(samples)
        if is_last:
            put_samples(message, ports.targets, samples.targets)
            put_samples(message, ports.target_weights, micro_batch.target_weights)
            window(message, ports.target_weights)[len(samples) :] = 0  # padding does not count
            if micro_batch.smoothing is not None:
                put_samples(message, ports.smoothing, micro_batch.smoothing[None])
        return whole

    def step_optimizer(
        self, lr: float, weight_decay: float, step: int, settings: Settings = DEFAULTS
    ) -> list[int]:
        return _non_finite_stages(self.update(lr, weight_decay, step, settings))

    def infer(self, inputs: Tensors) -> Prediction:
        self._on_all("clear")
        return Prediction(self.predict(inputs), _non_finite_stages(self._on_all("report")))

    def predict(self, inputs: Tensors) -> Array:
        """The outputs of `infer`, without its check for infinity and NaN."""
        total = len(next(iter(inputs.values())))
        slices = micro_batches_in(total, self.samples)
        outputs = [self._no_outputs()]
        for first in range(0, len(slices), self._per_round):
            taken = slices[first : first + self._per_round]
            parts = [{name: x[own] for name, x in inputs.items()} for own in taken]
            lists = self._placement.prediction_lists(range(len(parts)))
            outputs += self._threads.run(partial(self._predict_in_stage, parts, lists))
        return np.concatenate(outputs)[:total]

    def _no_outputs(self) -> Array:
        return np.empty((0, *self.manifest.ports.prediction.shape[1:]), np.float32)

    def _predict_in_stage(
        self,
        micro_batches: Sequence[Tensors],
        lists: Sequence[Sequence[Action]],
        stage: int,
        transport: Transport[Array],
    ) -> Array:
        """One stage's share of a round. Only the stage with the last layer has outputs."""
        driver, ports = self._threads.drivers[stage], self.manifest.ports
        outputs, listeners = [self._no_outputs()], self._threads.listeners[stage]
        await_message = start_receivers(driver, listeners, lists[stage], predicts=True)
        # A kernel has a row for each micro-batch only if its inboxes hold them side by side.
        rows = 1 + max(x.micro_batch for x in driver.manifest.actions if x.name == "predict")

        def collect_output() -> Array:
            result = driver.collect()
            outputs.append(window(result, ports.prediction))
            return result

        def start_pass(action: Action, message: Array | None) -> Pending[Array]:
            if action.run == 0:
                message = self._images[stage].blank_message("predict", action.run)
                for name, layout in ports.prediction_inputs.items():
                    put_samples(message, layout, micro_batches[action.micro_batch][name])
            await_message(action)
            driver.submit("predict", message, action.micro_batch % rows, run=action.run)
            return collect_output if action.run == len(self._placement.runs) - 1 else driver.collect

        Executor(start_pass, transport).run(lists[stage], self._threads.feeders.get(stage))
        return np.concatenate(outputs)

    def events(self) -> list[Event]:
        drivers = self._threads.drivers
        logs = self._threads.run(lambda stage, _: _logged_times(drivers[stage], self._step_start))
        return [event for stage, log in enumerate(logs) for event in self._events_of(stage, log)]

    def call_seconds(self) -> list[Array]:
        """For each row of each stage's action table, how long its latest call ran, or NaN."""

        def seconds(stage: int, _: object) -> Array:
            times = Times(*_logged_times(self._threads.drivers[stage], 0).T)
            return np.asarray(times.finished - times.started)

        return self._threads.run(seconds)

    def _events_of(self, stage: int, log: Array) -> Iterator[Event]:
        relayed: dict[tuple[str, int, int], list[Action]] = {}  # a pass's transfers by the host
        for x in self._actions[stage]:
            if x.kind in TRANSFERS and transfer_edge(stage, x) in self._relayed:
                relayed.setdefault((PASS_OF[x.kind], x.micro_batch, x.run), []).append(x)
        sharing = Kind.ALL_REDUCE.value if self.manifest.schedule == DATA_PARALLEL else EXCHANGE
        for row, logged in zip(self.manifest.stages[stage].actions, log.tolist(), strict=True):
            times = Times(*logged)
            if np.isnan(times.started) or row.name == "predict":
                continue
            if row.name in SHARING:
                yield Event(sharing, None, stage, stage, times.offered, times.downloaded, row.run)
                continue
            micro_batch = row.micro_batch if row.name in COMPUTE else None
            name = "update" if row.name in ON_REQUEST else row.name
            call = Event(name, micro_batch, stage, None, times.started, times.finished, row.run)
            yield call
            # Only a board spends time on copying its messages.
            if row.name in CONTENTS and times.offered < times.started:
                transfers = relayed.get((row.name, row.micro_batch, row.run), [])
                yield from _copy_events(call, times, transfers, has_input=row.values_in > 0)


def _logged_times(driver: StageDriver, start: float) -> Array:
    """For each row of the action table, its Times since `start`, or NaN if it has not run since."""
    never = Times(*[np.nan] * len(Times._fields))
    times: Array = np.array([driver.log.get(row, never) for row in driver.manifest.actions])
    times -= start
    times[times[:, -1] < 0] = np.nan
    return times


def _copy_events(
    call: Event, times: Times, transfers: Sequence[Action], has_input: bool
) -> Iterator[Event]:
    """A pass's upload and download. A relayed message shows twice: once from each board."""
    content, micro_batch, stage = CONTENTS[call.name], call.micro_batch, call.stage
    sender = next((x.peer for x in transfers if x.kind in RECEIVES), HOST)
    if has_input:
        name = "input" if sender == HOST else content
        yield Event(name, micro_batch, stage, sender, times.offered, times.uploaded, call.run)
    for send in (x for x in transfers if x.kind not in RECEIVES):
        taker = send.run + TRANSFERS[send.kind]
        yield Event(content, micro_batch, send.peer, stage, times.finished, times.downloaded, taker)
