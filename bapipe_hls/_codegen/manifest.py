"""Describes a design to the host."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bapipe_hls._codegen.sources import KernelSources, digest_of
from bapipe_hls._fpga.layout import Layout
from bapipe_hls._fpga.network import Pass
from bapipe_hls._fpga.passes.messages import Message
from bapipe_hls._graph.graph import Port
from bapipe_hls._ir.views import Buffer, View
from bapipe_hls._planner.design import Design
from bapipe_host import manifest as host


def manifest_of(design: Design, sources: Sequence[KernelSources]) -> host.Manifest:
    recipe = design.network.recipe
    return host.Manifest(
        recipe.batch,
        design.micro_batches,
        design.schedule,
        recipe.precision,
        recipe.optimizer,
        recipe.loss,
        design.network.lanes,
        _ports(design),
        [_stage(design, index, kernel) for index, kernel in enumerate(sources)],
        files={},
        batchnorm=_batchnorm_port(design),
    )


def _batchnorm_port(design: Design) -> host.BatchNormPort | None:
    network, shares = design.network, design.network.training.shares
    if not network.trains_batchnorm:
        return None
    offsets = design.kernels[0].program.layout.mail["forward"].from_host.offsets
    unread = host.TensorLayout(0, [0], [1])
    placement = _placement(shares, offsets) if shares and shares.buffer in offsets else unread
    return host.BatchNormPort(placement, network.graph.needs_pairs)


def _placement(view: View, offsets: Mapping[Buffer, int]) -> host.TensorLayout:
    return host.TensorLayout(
        offsets[view.buffer] + view.offset, list(view.shape), list(view.strides)
    )


def _ports(design: Design) -> host.Ports:
    network = design.network
    first, last = (design.kernels[end].program.layout.mail for end in (0, -1))

    def as_data(view: View, port: Port, message: Message) -> host.TensorLayout:
        squeezed = view.reshaped((view.shape[0], *port.data_shape), network.lanes)
        assert squeezed
        return _placement(squeezed, message.offsets)

    def placed(way: Pass, routine: str) -> dict[str, host.TensorLayout]:
        ports, received = network.graph.inputs, first[routine].from_host
        return {
            name: replace(
                _placement(view, received.offsets),
                windows=[x.stride, x.dilation, x.pad_before],
                bf16=view.buffer in network.tier.bf16,
            )
            if (x := way.windows.get(name))
            else as_data(view, ports[name], received)
            for name, view in way.inputs.items()
        }

    labelled = last["forward"].from_host.offsets
    return host.Ports(
        placed(network.training, "forward"),
        _placement(network.targets, labelled),
        _placement(network.target_weights, labelled),
        placed(network.prediction, "predict"),
        as_data(network.prediction.output, network.graph.output, last["predict"].out),
    )


def _stage(design: Design, index: int, sources: KernelSources) -> host.StageManifest:
    stage, layout = design.stages[index], design.kernels[index].program.layout
    constants = design.network.store.constants
    return host.StageManifest(
        sources.name,
        digest_of(sources.files),
        stage.site.device.name,
        stage.site.position,
        stage.site.region,
        design.network.graph.layer_names(stage.layers),
        layout.dram_size,
        stage.shape.beat_lanes,
        _receivers(layout, index),
        sources.actions,
        [host.ScheduledAction(kind.value, m) for kind, m, _ in design.action_lists[index]],
        [copy for b in layout.state.members if b not in constants for copy in _copies(layout, b)],
        [
            host.Constant(_placement(view, layout.state.offsets), values.ravel().tolist())
            for view, values in (constants[b] for b in layout.state.members if b in constants)
        ],
    )


def _receivers(layout: Layout, index: int) -> list[host.Receiver]:
    ways = (("activations", -1, ("forward", "predict")), ("gradients", 1, ("backward",)))
    return [
        host.Receiver(
            f"stage_{index}_{name}",
            index + step,
            layout.inbox_address(0) + layout.inbox_starts[routines[0]],
            layout.inbox_starts["end"],
            {routine: layout.mail[routine].inbox.size for routine in routines},
        )
        for (name, step, routines), exists in zip(ways, layout.streams, strict=True)
        if exists
    ]


def _copies(layout: Layout, buffer: Buffer) -> list[host.ParameterCopy]:
    network, copy = layout.network, layout.network.store.copies[buffer]
    momenta = network.graph.momenta if network.trains_batchnorm else {}
    return [
        host.ParameterCopy(
            part.name,
            network.graph.parameters[part.name].role.value,
            list(part.shape),
            [host.Rearrangement(kind, list(by)) for kind, by in part.steps],
            _placement(copy.view, layout.state.offsets),
            momenta.get(part.name, 1.0),
        )
        for part in copy.weight.parts
    ]
