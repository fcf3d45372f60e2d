"""Builds the manifest, which tells the host how to drive a design's kernels.

`bapipe_host.manifest` defines its format.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bapipe_hls._codegen.sources import KernelSources, digest_of
from bapipe_hls._fpga.isa import Awaits
from bapipe_hls._fpga.layout import Layout
from bapipe_hls._fpga.messages import Message, RoutineMessages
from bapipe_hls._fpga.network import ForwardPass
from bapipe_hls._fpga.stage import Run, kind_of
from bapipe_hls._graph.graph import Port
from bapipe_hls._ir.store import WeightCopy
from bapipe_hls._ir.views import Buffer, View
from bapipe_hls._planner.fpga_model.design import FpgaDesign
from bapipe_host import manifest as host


def manifest_of(design: FpgaDesign, sources: Sequence[KernelSources]) -> host.Manifest:
    recipe = design.network.recipe
    return host.Manifest(
        batch=recipe.batch,
        micro_batches=design.micro_batches,
        schedule=design.schedule_name,
        precision=recipe.precision,
        optimizer=recipe.optimizer,
        loss=recipe.loss,
        lanes=design.network.lanes,
        ports=_ports(design),
        stages=[_stage(design, index, kernel) for index, kernel in enumerate(sources)],
        files={},
        batchnorm=_batchnorm_port(design),
    )


def _messages(design: FpgaDesign, kind: str, run: int) -> RoutineMessages:
    """Those of a pass in the run's first replica."""
    layout = design.programs[design.placement.stages_of(run)[0]].layout
    return layout.messages[layout.routine_for(kind, run)]


def _added_by_host(layout: Layout, run: int) -> dict[Buffer, int]:
    """The offsets of what the host adds to a run's forward message, from the first of those.

    Whatever comes before them depends on whether the replica has a stream link.
    """
    name = layout.routine_for("forward", run)
    routine, offsets = layout.routines[name], layout.messages[name].from_host.offsets
    added = routine.receives[routine.relayed :]
    return {buffer: offsets[buffer] - offsets[added[0]] for buffer in added}


def _batchnorm_port(design: FpgaDesign) -> host.BatchNormPort | None:
    network, shares = design.network, design.network.training.shares
    if not network.trains_batchnorm:
        return None
    offsets = _messages(design, "forward", 0).from_host.offsets
    placement = (
        _tensor_layout(shares, offsets) if shares and shares.buffer in offsets else host.UNREAD
    )
    return host.BatchNormPort(placement, network.graph.needs_pairs)


def _tensor_layout(view: View, offsets: Mapping[Buffer, int]) -> host.TensorLayout:
    return host.TensorLayout(
        offsets[view.buffer] + view.offset, list(view.shape), list(view.strides)
    )


def _ports(design: FpgaDesign) -> host.Ports:
    network, last = design.network, len(design.runs) - 1

    def as_data(view: View, port: Port, message: Message) -> host.TensorLayout:
        squeezed = view.reshaped((view.shape[0], *port.data_shape), network.lanes)
        assert squeezed
        return _tensor_layout(squeezed, message.offsets)

    def inputs(forward: ForwardPass, routine: str) -> dict[str, host.TensorLayout]:
        received, found = _messages(design, routine, 0).from_host, {}
        for name, view in forward.inputs.items():
            if name in forward.windows:  # the host sends a first convolution's taps
                (axis, turned), bf16 = forward.windows[name], view.buffer in network.tier.bf16
                found[name] = replace(
                    _tensor_layout(replace(view, offset=view.offset >> bf16), received.offsets),
                    windows=[axis.stride, axis.dilation, axis.pad_before],
                    bf16=bf16,
                    turned=turned,
                )
            else:
                found[name] = as_data(view, network.graph.inputs[name], received)
        return found

    labelled = _added_by_host(design.programs[design.placement.stages_of(last)[0]].layout, last)
    predicted = _messages(design, "predict", last).out
    return host.Ports(
        training_inputs=inputs(network.training, "forward"),
        targets=_tensor_layout(network.targets, labelled),
        target_weights=_tensor_layout(network.target_weights, labelled),
        prediction_inputs=inputs(network.prediction, "predict"),
        prediction=as_data(network.prediction.output, network.graph.output, predicted),
        smoothing=_tensor_layout(network.smoothing, labelled) if network.smoothing else host.UNREAD,
    )


def _stage(design: FpgaDesign, index: int, sources: KernelSources) -> host.StageManifest:
    stage, layout = design.stages[index], design.kernels[index].program.layout
    constants = design.network.store.constants
    return host.StageManifest(
        kernel=sources.name,
        digest=digest_of(sources.files),
        device=stage.worker.device.name,
        board=stage.worker.position,
        region=stage.worker.region,
        layers=design.names_of(stage),
        dram_values=layout.dram_size,
        beat_values=stage.shape.beat_lanes,
        fetch_ports=design.programs[index].fetch_ports,
        receivers=_receivers(design, index),
        actions=sources.actions,
        schedule=[
            host.ScheduledAction(x.kind.value, x.micro_batch, x.run)
            for x in design.action_lists[index]
        ],
        parameters=[
            copy for b in layout.state.members if b not in constants for copy in _copies(layout, b)
        ],
        constants=[
            host.Constant(_tensor_layout(view, layout.state.offsets), values.ravel().tolist())
            for view, values in (constants[b] for b in layout.state.members if b in constants)
        ],
        runs=[_run(layout, run) for run in layout.runs],
        micro_batches=list(design.placement.micro_batches_of(index)),
    )


def _run(layout: Layout, run: Run) -> host.RunManifest:
    forward = layout.routines[layout.routine_for("forward", run.number)]
    offset = _added_by_host(layout, run.number)[forward.receives[-1]] if forward.momenta else 0
    return host.RunManifest(run.number, len(run.layers), list(forward.momenta), offset)


def _receivers(design: FpgaDesign, index: int) -> list[host.Receiver]:
    """One for each stream link that leads to the stage."""
    layout = design.programs[index].layout

    def inboxes(token: Awaits) -> list[host.Inbox]:
        return [
            host.Inbox(
                kind_of(name),
                routine.run.number,
                layout.inbox_address(0) + layout.inbox_starts[name],
                layout.messages[name].inbox.size,
            )
            for name, routine in layout.routines.items()
            if routine.run and layout.messages[name].awaits is token
        ]

    sides = ("previous", Awaits.ACTIVATIONS), ("next", Awaits.GRADIENTS)
    return [
        host.Receiver(f"stage_{index}_{token}", peer, side, layout.inbox_size, inboxes(token))
        for (side, token), peer in zip(sides, design.stream_peers[index], strict=True)
        if peer is not None
    ]


def _shared_offset(layout: Layout, copy: WeightCopy) -> int:
    """Where the copy's gradient or pending value lies in the `load_shared` message, or -1."""
    state = layout.state
    if copy.view.buffer not in state.shared or not copy.partner:
        return -1
    message, at = layout.messages["load_shared"].from_host, state.offsets[copy.partner]
    pool = next(x for x in message.stand_ins if 0 <= at - state.offsets[x] < x.size)
    return message.offsets[pool] + at - state.offsets[pool] + copy.view.offset


def _copies(layout: Layout, buffer: Buffer) -> list[host.ParameterCopy]:
    network, copy = layout.network, layout.network.store.copies[buffer]
    momenta = network.graph.momenta if network.trains_batchnorm else {}
    return [
        host.ParameterCopy(
            part.name,
            network.graph.parameters[part.name].role.value,
            list(part.shape),
            [host.Rearrangement(kind, list(by)) for kind, by in part.steps],
            _tensor_layout(copy.view, layout.state.offsets),
            momenta.get(part.name, 1.0),
            _shared_offset(layout, copy),
        )
        for part in copy.weight.parts
    ]
