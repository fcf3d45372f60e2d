"""A Zynq's contiguous pool is a boot setting: a plan may outgrow it, but one that does not wins."""

import math
from collections.abc import Iterator
from dataclasses import replace

from bapipe_hls._cluster.board import Board, Device
from bapipe_hls._cluster.cluster import Cluster
from bapipe_hls._cluster.units import format_size
from bapipe_hls._planner.allocation import allocated_bytes
from bapipe_hls._planner.arrangement import Arrangement
from bapipe_hls._planner.design import Design


def pools_needed(plan: Arrangement) -> dict[int, int]:
    """In bytes, for each stage that outgrows its board's pool, but not the board's memory."""
    if not isinstance(plan, Design):
        return {}
    sizes = zip(
        (stage.site for stage in plan.stages), map(allocated_bytes, plan.programs), strict=True
    )
    return {
        index: size
        for index, (site, size) in enumerate(sizes)
        if site.board.allocatable_bytes(site.region) < size <= site.bank_bytes
    }


def boot_setting(size: int) -> str:
    return f"cma={math.ceil(size / 2**20)}M"


def pool_warnings(plan: Arrangement) -> Iterator[str]:
    for index, needed in pools_needed(plan).items():
        site = plan.stages[index].site
        yield (
            f"On a real board, {plan.describe_stage(index)} needs {format_size(needed)} of "
            f"buffers, where {format_size(site.board.allocatable_bytes(site.region))} can be "
            f"allocated. Boot it with at least {boot_setting(needed)}, and give that size as "
            "`region_bytes` under [memory] in a board file."
        )


def confined_to_pools(cluster: Cluster) -> Cluster:
    """As if each Zynq had no memory beyond its pool."""

    def confined(device: Device) -> Device:
        if not (isinstance(device, Board) and device.has_pool):
            return device
        memory = device.memory.model_copy(update={"bytes": device.allocatable_bytes(0)})
        return device.model_copy(update={"memory": memory})

    return replace(cluster, devices=tuple(map(confined, cluster.devices)))


def moved_to(cluster: Cluster, plan: Arrangement) -> Arrangement:
    """The same stages in the same places of `cluster`."""
    sites = {(site.position, site.region): site for site in cluster.sites}
    stages = (replace(x, site=sites[x.site.position, x.site.region]) for x in plan.stages)
    return replace(plan, cluster=cluster, stages=tuple(stages))
