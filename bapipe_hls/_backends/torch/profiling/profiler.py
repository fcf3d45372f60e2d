"""Measures a model on every rank of a run at once, as they would share a machine in training."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import fmean

import numpy as np
import torch

from bapipe_hls._backends.torch.copies import weights_of
from bapipe_hls._backends.torch.profiling.gauges import prepare_profiler
from bapipe_hls._backends.torch.profiling.layer_meter import Reading, measure_layers
from bapipe_hls._backends.torch.profiling.link_meter import (
    measure_control,
    measure_link,
    measure_loss,
)
from bapipe_hls._backends.torch.ranks.context import RankContext, Ranks
from bapipe_hls._backends.torch.ranks.launch import gpu_choices, ranks_for
from bapipe_hls._backends.torch.spec import NetSpec, net_spec
from bapipe_hls._cluster.board import Device, Processor
from bapipe_hls._cluster.catalogue import known_devices
from bapipe_hls._cluster.cluster import Cluster
from bapipe_hls._errors import InputError
from bapipe_hls._executor.peers import own_rank
from bapipe_hls._graph.graph import Graph, Port
from bapipe_hls._graph.weights import Floats
from bapipe_hls._planner.gpu.measured import VERSION, LayerRecord, Measurements, Run
from bapipe_hls._planner.gpu.profile import Profile, update_traffic
from bapipe_hls._planner.gpu.roofline import estimated
from bapipe_hls._planner.planning import micro_batch_sizes
from bapipe_hls._recipe.recipe import Recipe

_COPIES = 4  # of a trained weight, at the most: itself, its gradient and Adam's moments
_MEMORY_SHARE = 0.25  # for the layers that are measured together; the estimate leaves scratch out


def _own_gpu(context: RankContext) -> tuple[str, int] | None:
    """Its name and its bytes of memory."""
    if not context.gpus()[0]:
        return None
    gpu = torch.cuda.get_device_properties(context.rank.on_host % context.gpus()[0])
    return gpu.name, gpu.total_memory


def _device_of(gpu: tuple[str, int] | None) -> Device:
    """A GPU that has no file here gets one's figures, of which only its memory is ever read."""
    if gpu is None:
        return known_devices()["cpu"]
    words = re.findall(r"[a-z0-9]+", gpu[0].lower())
    known = (x for x in words if isinstance(known_devices().get(x), Processor))
    like = known_devices()["v100"]
    memory = like.memory.model_copy(update={"bytes": gpu[1]})
    return like.model_copy(update={"name": next(known, "-".join(words)), "memory": memory})


def _free(_: RankContext) -> None:
    torch.cuda.empty_cache()


@contextmanager
def _ranks(total: int) -> Iterator[Ranks]:
    ranks = ranks_for(total)
    try:
        yield ranks
    finally:
        ranks.close(_free)


def measure(
    graph: Graph,
    digest: str,
    recipe: Recipe,
    cluster: Cluster | None,
    micro_batches: Sequence[int] = (),
    autocast: bool = False,
    seconds: float = 10.0,
) -> Measurements:
    """With no cluster, on the device of this process or of each that torchrun has started."""
    net, total = net_spec(graph, recipe, autocast), len(cluster.devices) if cluster else 0
    total = total or own_rank().total
    names = [f"rank {rank}" for rank in range(total)]
    prepare_profiler()
    with _ranks(total) as ranks:
        if cluster is None:
            found = map(_device_of, ranks.run(lambda _: _own_gpu, names, "name its device"))
            cluster = Cluster(tuple(found), (None,) * (total - 1), (None,) * total)
        devices = [site.processor for site in cluster.sites]
        on_gpus = gpu_choices(ranks, names, [x.name != "cpu" for x in devices], insists=True)
        sizes = _sizes(graph, net, recipe, cluster, micro_batches)
        budget = _MEMORY_SHARE * min(x.memory.bytes for x in devices)
        largest = max(x.kept_bytes for x in estimated(graph, devices[:1], 1).nodes)
        sizes = [n for n in sizes if n * largest <= budget] or sizes[:1]
        estimate = estimated(graph, devices[:1], max(sizes))
        windows = list(_windows(estimate, budget))
        random, values = np.random.default_rng(0), graph.values()
        inputs = {name: _made_up(port, max(sizes), random) for name, port in graph.inputs.items()}
        readings, unkept = [], set[str]()
        for layers in windows:
            own = {name: values[name] for x in weights_of(net, layers) for name in x.names}
            task = partial(measure_layers, net=net, layers=layers, values=own, inputs=inputs)
            task = partial(task, sizes=sizes, seconds=seconds / len(windows), unkept=unkept)
            what = f"measure layers {layers} of model {digest[:16]} at {sizes} samples"
            tasks = [partial(task, on_gpu=on_gpu) for on_gpu in on_gpus]
            readings.append(ranks.run(tasks.__getitem__, names, what))
            sizes = [n for n in sizes if all(n in x.figures for x in readings[-1])]
            if not sizes:
                raise InputError(
                    f"The layer {net.layers[layers.start].name!r} or one soon after it does not "
                    "fit in the GPU's memory. Use smaller micro-batches."
                )
            inputs, unkept = readings[-1][0].outputs, readings[-1][0].unkept
        links = [measure_link(ranks, names, first, all(on_gpus)) for first in range(total - 1)]
        control = measure_control(ranks, names)
        losses = measure_loss(ranks, names, links) if links and not any(on_gpus) else [0.0]
    by_device: dict[str, list[Sequence[Reading]]] = {}
    for device, by_window in zip(devices, zip(*readings, strict=True), strict=True):
        by_device.setdefault(device.name, []).append(by_window)
    overheads = {"control_seconds": _rounded(control), "seconds_per_byte": _rounded(fmean(losses))}
    runs = _runs(by_device, sizes, estimate, recipe.optimizer)
    return Measurements(
        format="bapipe-profile",
        version=VERSION,
        model_sha256=digest,
        links=links,
        runs=[run.model_copy(update=overheads) for run in runs],
    )


def _sizes(
    graph: Graph, net: NetSpec, recipe: Recipe, cluster: Cluster, counts: Sequence[int]
) -> list[int]:
    """Those that the planner would try, and every half of the batch for other clusters' sake."""
    forced: Sequence[int | None] = list(counts) or [None]
    sizes = {n for x in forced for n in micro_batch_sizes(graph, recipe, x, (), cluster)}
    half = recipe.batch
    while not counts and half % 2 == 0 and (half := half // 2) >= min(sizes):
        sizes.add(half)
    net.check_batchnorm(min(sizes))
    return sorted(sizes)


def _windows(estimate: Profile, budget: float) -> Iterator[range]:
    """A model that needs a pipeline is measured in runs of layers that one device can hold."""
    first, used = 0, 0.0
    for position, node in enumerate(estimate.nodes):
        needs = _COPIES * node.trained_bytes + node.frozen_bytes + node.kept_bytes
        if position > first and used + needs > budget:
            yield range(first, position)
            first, used = position, 0.0
        used += needs
    yield range(first, len(estimate.nodes))


def _made_up(port: Port, samples: int, random: np.random.Generator) -> Floats:
    shape = (samples, *port.shape)
    if port.whole:
        return random.integers(port.limit or 2, size=shape).astype(np.float32)
    return random.standard_normal(shape, np.float32)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _runs(
    by_device: Mapping[str, Sequence[Sequence[Reading]]],
    sizes: Sequence[int],
    estimate: Profile,
    optimizer: str,
) -> Iterator[Run]:
    """Ranks on one kind of device give their mean."""
    traffic = update_traffic(sum(node.trained_bytes for node in estimate.nodes), optimizer)
    for device, by_rank in by_device.items():
        update = np.mean([sum(x.update_seconds for x in own) for own in by_rank])
        for samples in sizes:
            tables = [np.hstack([np.vstack(x.figures[samples]) for x in own]) for own in by_rank]
            layers = {}
            for node, column in zip(estimate.nodes, np.mean(tables, 0).T, strict=True):
                forward, backward, inputs, weights = map(_rounded, column[:4])
                kept, scratch, early, late, waiting = map(round, column[4:])
                layers[node.name] = LayerRecord(
                    forward_seconds=forward,
                    backward_seconds=backward,
                    halves_seconds=(inputs, weights),
                    kept_bytes=kept,
                    scratch_bytes=scratch,
                    halves_scratch_bytes=(early, late),
                    waiting_bytes=waiting,
                )
            rate = _rounded(traffic / update) or None
            yield Run(device=device, samples=samples, update_bytes_per_second=rate, layers=layers)
