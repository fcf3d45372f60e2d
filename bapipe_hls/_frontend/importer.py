"""Builds the layer graph of an ONNX model.

Shapes are traced at the file's own batch size, so that one baked into a Reshape resolves, and the
axis that holds the samples is followed from node to node. Layers keep one sample's share.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from bapipe_hls._errors import InputError, about
from bapipe_hls._frontend.model import Model
from bapipe_hls._frontend.node import Activation
from bapipe_hls._frontend.readers.registry import OPERATORS
from bapipe_hls._frontend.source.preparation import Source
from bapipe_hls._frontend.tracing.inputs import Inputs, UnequalBatchesError
from bapipe_hls._frontend.tracing.parameters import Parameters
from bapipe_hls._frontend.tracing.tracer import Trace, traced
from bapipe_hls._graph.attention import with_quick_attention
from bapipe_hls._graph.gelu import with_whole_gelus
from bapipe_hls._graph.graph import Argument, Graph, Port
from bapipe_hls._graph.rewrites import with_exact_quotients
from bapipe_hls._graph.weights import Role, Shape
from bapipe_hls._text import listed

_PROBE = 2  # the least batch size that shows where an open batch goes


def import_graph(
    model: Model,
    input_shapes: Mapping[str, Shape],
    freeze: Sequence[str] = (),
    unfreeze: Sequence[str] = (),
    own_loss: bool = False,
) -> Graph:
    """The graph to train. Raises InputError, naming every node that cannot be trained."""
    graph = checked_graph(model, input_shapes, freeze, unfreeze, own_loss)
    if not any(parameter.role is Role.TRAINED for parameter in graph.parameters.values()):
        raise InputError(
            f"{model._name}: It has no parameter to train. `bapipe inspect` gives the reasons."
        )
    return graph


def checked_graph(
    model: Model,
    input_shapes: Mapping[str, Shape],
    freeze: Sequence[str] = (),
    unfreeze: Sequence[str] = (),
    own_loss: bool = False,
) -> Graph:
    """As `import_graph`, but a model with nothing to train is accepted."""
    with about(model._name):
        trace = trace_model(model, input_shapes, freeze, unfreeze, own_loss)
        if trace.problems:
            lines = ["These nodes cannot be trained:", *(f"  {x}" for x in trace.problems)]
            if any(problem.reason is None for problem in trace.problems):
                lines.append(
                    "Replace the unsupported operators, and export again. Supported: "
                    f"{', '.join(sorted(OPERATORS))}."
                )
            if any(problem.mixes_samples for problem in trace.problems):
                lines.append(
                    "Each input needs an axis of samples, and only BatchNorm may mix them."
                )
            if _sorts_by_length(trace):
                lines.append(
                    "A packed sequence with enforce_sorted=False sorts the batch, which mixes its "
                    "samples. Export with enforce_sorted=True: the file then takes any order."
                )
            raise InputError("\n".join(lines))
        graph = with_whole_gelus(with_exact_quotients(graph_of(trace.source, trace)))
        graph = with_quick_attention(graph)
        record = model._source.exporter.record
        shifts_labels = bool(record and record.shifts_labels)
        return replace(graph, arguments=_arguments(model), shifts_labels=shifts_labels)


def _sorts_by_length(trace: Trace) -> bool:
    recurrent = (node for _, node in trace.source.nodes if node.op_type in ("GRU", "LSTM", "RNN"))
    has_lengths = any(any(node.input[4:5]) for node in recurrent)
    return has_lengths and any(problem.op_type == "TopK" for problem in trace.problems)


def _arguments(model: Model) -> tuple[Argument, ...]:
    record, graph = model._source.exporter.record, model._proto.graph
    if record and record.arguments:
        return tuple(record.arguments)
    stored = {tensor.name for tensor in graph.initializer}
    names = (info.name for info in graph.input if info.name not in stored)
    return tuple(Argument((position,), name) for position, name in enumerate(names))


def trace_model(
    model: Model,
    input_shapes: Mapping[str, Shape],
    freeze: Sequence[str],
    unfreeze: Sequence[str],
    own_loss: bool = False,
) -> Trace:
    """Finds the axis of the samples by trying: first each input's first axis, then its second."""
    source = model._source_for(own_loss)
    fresh = partial(Parameters, source.exporter, freeze, unfreeze)

    def attempt(usual_axes: tuple[int, int]) -> Trace:
        inputs = Inputs(source.inputs, input_shapes, usual_axes)
        # A file may leave its batch open, and still have a 1 baked in further on.
        for samples in [inputs.fixed_samples] if inputs.fixed_samples else [_PROBE, 1]:
            trace = traced(source, inputs.activations(samples), samples, fresh)
            if all(x.reason is None or x.mixes_samples for x in trace.problems):
                break
        if not trace.problems and trace.is_stale:
            trace = traced(source, trace.inputs, samples, partial(fresh, earlier=trace.parameters))
        _settle_batch_size(trace, inputs, fresh)
        return trace

    def with_second_axis() -> Trace | None:
        """For every input; or for all but the first, as in an LSTM that is given its state."""
        for axes in [(1, 1), (0, 1)][: len(source.inputs)]:
            with suppress(InputError):
                if not (other := attempt(axes)).problems:
                    return other
        return None

    try:
        trace = attempt((0, 0))
    except UnequalBatchesError:
        if (trace_or_none := with_second_axis()) is None:
            raise
        trace = trace_or_none
    if any(problem.mixes_samples for problem in trace.problems):
        trace = with_second_axis() or trace
    if not trace.problems:
        trace.check_roles()
    return trace


def _settle_batch_size(trace: Trace, inputs: Inputs, fresh: Callable[[], Parameters]) -> None:
    """Tells the trace's totals of a fixed batch, or checks how they follow an open one."""
    trace.totals.fixed_samples, more = inputs.fixed_samples, trace.samples + 1
    if trace.totals.reads_batch_size and not (trace.problems or inputs.fixed_samples):
        trace.totals.check_against(
            traced(trace.source, inputs.activations(more), more, fresh).totals
        )


def warnings_of(source: Source, trace: Trace) -> Iterator[str]:
    yield from source.warnings
    yield from trace.parameters.warnings()
    moved = [x.name for x in trace.inputs if x.batch and x.batch.axis != -len(x.shape)]
    if moved:
        yield (
            f"The samples of {listed(moved)} are not on the first axis in the model. Data and "
            "predictions still have them first."
        )


def graph_of(source: Source, trace: Trace) -> Graph:
    output = trace.values.get(source.output)
    if not isinstance(output, Activation) or not output.made_by:
        raise InputError("Its output is not computed from its input by a supported layer.")
    if 0 in output.shape:
        raise InputError(f"Its output {output.name!r} is empty.")
    if output.dtype.kind != "f":
        raise InputError(f"Its output {output.name!r} is {output.dtype}, which has no gradient.")
    parameters, port = trace.parameters.finish(), _port(output, trace)
    layers, total = trace.totals.finish(parameters, math.prod(port.shape))
    warnings = list(warnings_of(source, trace))
    if total and total.fixed_samples and total.grows_with_batch:
        warnings.append(
            f"The loss sums over a batch that the model fixes at {total.fixed_samples}, so with "
            f"any batch it is {total.fixed_samples} times a sample's mean. Export with an open "
            "batch to sum over all samples. In torch, len(x) fixes it, and x.size(0) does not."
        )
    return Graph(
        {x.name: _port(x, trace) for x in trace.inputs},
        layers,
        output.name,
        port,
        parameters,
        tuple(warnings),
        total=total,
    )


def _port(x: Activation, trace: Trace) -> Port:
    """An input or the output, for one sample."""
    axis = (x.batch.axis + len(x.shape)) if x.batch else 0
    shape = tuple(size // trace.samples if at == axis else size for at, size in enumerate(x.shape))
    limit = trace.layers.limits.get(x.name)
    is_integer = x.dtype.kind != "f" or limit is not None
    return Port(
        shape,
        axis if shape[axis:][:1] == (1,) else None,
        is_integer,
        2 if x.dtype.kind == "b" else limit,
    )
