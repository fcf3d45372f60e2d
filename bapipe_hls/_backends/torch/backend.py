"""The torch backend, as a Trainer sees it."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from bapipe_hls._backends.torch.copies import pieces_of, ties_of, weights_of
from bapipe_hls._backends.torch.passes import Feed
from bapipe_hls._backends.torch.ranks.context import RankContext, T
from bapipe_hls._backends.torch.ranks.launch import choose_gpus, open_ranks
from bapipe_hls._backends.torch.runner import Copies, Outcome, Runner, Span
from bapipe_hls._backends.torch.spec import plan_spec
from bapipe_hls._executor.backend import Options, Prediction, Report, Tensors
from bapipe_hls._executor.batch import Batch, micro_batches_in
from bapipe_hls._graph.graph import Graph
from bapipe_hls._graph.weights import Role
from bapipe_hls._planner.plan import Plan
from bapipe_hls._schedules.actions import COMPUTE, RECEIVES, Kind, micro_batches_of
from bapipe_hls._schedules.simulator import Event
from bapipe_host.packing import Array

_KEYS = itertools.count()  # under which each rank holds a backend's runner


def _start(key: int, make: Callable[[RankContext], Runner], context: RankContext) -> None:
    context.kept[key] = make(context)


def _apply(key: int, call: Callable[[Runner], T], context: RankContext) -> T:
    return call(context.kept[key])


def _drop(key: int, context: RankContext) -> None:
    if runner := context.kept.pop(key, None):
        runner.close()


def _constant(value: T, _: object) -> T:
    return value


class TorchBackend:
    def __init__(self, plan: Plan, options: Options) -> None:
        assert plan._graph
        self._graph: Graph = plan._graph
        chosen, self._key = plan._arrangement, next(_KEYS)
        self._spec = plan_spec(self._graph, chosen, options.bf16)
        self._spec.net.check_batchnorm(chosen.samples)
        self._names = list(map(chosen.describe_stage, range(len(chosen.stages))))
        self._holders = 1 if self._spec.replicates else len(self._names)  # of distinct weights
        self._ties = ties_of(self._spec.net, self._spec.stages[: self._holders])
        self._loaded: Tensors = {}
        self._ranks = open_ranks(len(self._names))
        fpgas = chosen.cluster.has_fpgas
        wishes = [None if fpgas else stage.site.device.name != "cpu" for stage in chosen.stages]
        try:
            on_gpus = choose_gpus(self._ranks, self._names, wishes)
            make = partial(
                Runner, spec=self._spec, ties=self._ties, on_gpus=on_gpus, traces=options.trace
            )
            what = f"start plan {self._spec.digest[:16]} of model {plan._model._digest[:16]}"
            self._ranks.run(lambda _: partial(_start, self._key, make), self._names, what)
        except BaseException:
            self.close()
            raise

    @property
    def writes_files(self) -> bool:
        return self._ranks.writes_files

    def on_each(self, call_for: Callable[[int], Callable[[Runner], T]], what: str) -> list[T]:
        return self._ranks.run(lambda i: partial(_apply, self._key, call_for(i)), self._names, what)

    def _from_holders(self, method: Callable[[Runner], list[T]], what: str) -> list[list[T]]:
        nothing: Callable[[Runner], list[T]] = partial(_constant, [])
        return self.on_each(lambda i: method if i < self._holders else nothing, what)[
            : self._holders
        ]

    def load(self, values: Tensors, moments: Sequence[Tensors] = ()) -> None:
        def call_for(rank: int) -> Callable[[Runner], None]:
            weights = weights_of(self._spec.net, self._spec.stages[rank])
            names = {name for weight in weights for name in weight.names}
            own, *rest = ({n: x[n] for n in names if n in x} for x in (values, *moments))
            return partial(Runner.load, values=own, moments=rest)

        self._loaded = values
        self.on_each(call_for, "load the weights")

    def values(self) -> dict[str, Array]:
        """What no layer reads, such as the rest of a sliced table, stays as it was loaded."""
        result = {name: np.array(x, np.float32, order="C") for name, x in self._loaded.items()}
        return _put(self._from_holders(Runner.values, "read the weights"), result)

    def moments(self) -> list[dict[str, Array]]:
        by_stage = self._from_holders(Runner.moments, "read the optimizer's state")
        return [_put(copies, self._zeros()) for copies in zip(*by_stage, strict=True)]

    def gradients(self) -> dict[str, Array]:
        totals, by_stage = self._zeros(), self._from_holders(Runner.gradients, "read the gradients")
        for part, origins, held in pieces_of(itertools.chain(*by_stage)):
            totals[part.name].reshape(-1)[origins] += held
        return totals

    def _zeros(self) -> dict[str, Array]:
        trained = (x for x in self._graph.parameters.items() if x[1].role is Role.TRAINED)
        return {name: np.zeros(parameter.value.shape, np.float32) for name, parameter in trained}

    def accumulate(self, batch: Batch, seed: int) -> Report:
        spec, weight = self._spec, float(self._spec.net.loss.target_weights(batch.targets).max())
        needs_pairs = spec.net.batch_statistics and self._graph.needs_pairs
        runs = micro_batches_in(len(batch), spec.samples, needs_pairs)

        def call_for(rank: int) -> Callable[[Runner], Outcome]:
            own, layers = micro_batches_of(spec.actions[rank]), spec.stages[rank]
            taken = runs[own[0] : own[-1] + 1] or runs[:1]  # an idle replica repeats the first
            first, part = taken[0].start, batch[taken[0].start : taken[-1].stop]
            inputs = part.inputs if layers.start == 0 else {}
            targets = part.targets if layers.stop == len(spec.net.layers) else None
            feed = Feed(len(batch), first, inputs, targets, weight, seed, needs_pairs)
            return partial(Runner.accumulate, feed=feed)

        checksum = zlib.crc32(batch.targets.tobytes())
        what = f"train on {len(batch)} samples (targets {checksum:08x}, step seed {seed})"
        outcomes = self.on_each(call_for, what)
        # NaN spreads onwards in the forward pass and then back, so these are where it began.
        forward = [i for i, outcome in enumerate(outcomes) if outcome.forward_fault]
        backward = [i for i, outcome in enumerate(outcomes) if outcome.backward_fault]
        faulty = (forward or backward) if spec.replicates else (forward[:1] or backward[-1:])
        return Report(sum(outcome.loss for outcome in outcomes), faulty)

    def share_tied_gradients(self) -> None:
        if self._ties:
            self.on_each(lambda _: Runner.share_tied_gradients, "sum the tied gradients")

    def step_optimizer(self, lr: float, weight_decay: float, step: int) -> list[int]:
        call = partial(Runner.update, lr=lr, weight_decay=weight_decay, step=step)
        what = f"make update {step} at a rate of {lr} and a decay of {weight_decay}"
        return [i for i, overflowed in enumerate(self.on_each(lambda _: call, what)) if overflowed]

    def infer(self, inputs: Tensors) -> Prediction:
        total = len(next(iter(inputs.values())))
        results = self.on_each(
            lambda i: partial(Runner.infer, feed=Feed(total, inputs={} if i else inputs)),
            f"predict for {total} samples",
        )
        outputs, _ = results[self._holders - 1]
        outputs = np.empty(0, np.float32) if outputs is None else outputs
        faulty = [i for i, (_, fault) in enumerate(results) if fault]
        return Prediction(outputs.reshape(total, *self._graph.output.data_shape), faulty[:1])

    def events(self) -> list[Event]:
        return events_of(self.on_each(lambda _: Runner.spans, "read the timeline"))

    def in_any_process(self, flag: bool) -> bool:
        return any(self.on_each(lambda _: partial(_constant, flag), "agree whether to stop"))

    def close(self) -> None:
        self._ranks.close(partial(_drop, self._key))


def _put(by_stage: Iterable[Copies], tensors: dict[str, Array]) -> dict[str, Array]:
    for part, origins, held in pieces_of(itertools.chain(*by_stage)):
        tensors[part.name].reshape(-1)[origins] = held
    return tensors


_SHOWN = (*COMPUTE, "clear", "report", "update")
_TRANSFERS = {
    Kind.RECEIVE_ACTIVATION: ("activation", Kind.SEND_ACTIVATION),
    Kind.RECEIVE_GRADIENT: ("gradient", Kind.SEND_GRADIENT),
}


def events_of(by_stage: Sequence[Sequence[Span]]) -> list[Event]:
    """Torch does not say when a message arrives, so a transfer lasts until its stage takes it."""
    starts = {(i, *span[:2]): span[2] for i, spans in enumerate(by_stage) for span in spans}
    events, taken = [], dict[tuple[int, str], float]()
    for stage, spans in enumerate(by_stage):
        for name, micro_batch, start, end in spans:
            if name in _SHOWN:
                events.append(Event(name, micro_batch, stage, None, start, end))
            elif name in RECEIVES:
                (content, send), sender = _TRANSFERS[Kind(name)], stage + RECEIVES[Kind(name)]
                sent = max(starts[sender, send, micro_batch], taken.get((stage, name), 0.0))
                events.append(Event(content, micro_batch, stage, sender, min(sent, end), end))
                taken[stage, name] = end
    return events
