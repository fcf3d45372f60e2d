"""Puts a plan's stages on Alveo cards, in one process or across those of torchrun."""

import re
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bapipe_hls._backends.boards.bitstreams import checked_xclbin, stages_by_board
from bapipe_hls._backends.boards.opening import START_SECONDS, opening
from bapipe_hls._cluster.cluster import Cluster
from bapipe_hls._errors import InputError
from bapipe_hls._executor.peers import Rank
from bapipe_hls._executor.stage_threads import DeviceOrRank, stage_name
from bapipe_hls._executor.task_thread import TaskThread
from bapipe_host.board import SLICE_SECONDS, BoardStage, slices
from bapipe_host.manifest import Manifest
from bapipe_host.stage import DeviceError
from bapipe_host.xclbin import Xclbin
from bapipe_host.xrt import Card, reset_advice, skip_destructors_at_exit

_ADDRESS = re.compile(r"\d{1,4}|([0-9a-f]{4}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", re.I | re.ASCII)


def _owners(boards: list[int], rank: Rank) -> dict[int, int]:
    """The rank that drives each board. The ranks share the boards equally, in order."""
    if rank.world_size > len(boards):
        raise InputError(
            f"torchrun started {rank.world_size} processes, but the plan uses {len(boards)} "
            "card(s). Start one process on each host, or one for each card."
        )
    return {board: i * rank.world_size // len(boards) for i, board in enumerate(boards)}


def process_names(manifest: Manifest, rank: Rank) -> list[str]:
    """For each rank, the stages that it runs, as other ranks' errors name them."""
    owners = _owners(list(stages_by_board(manifest)), rank)
    return [
        ", ".join(stage_name(stage) for stage in manifest.stages if owners[stage.board] == number)
        for number in range(rank.world_size)
    ]


def _addresses(cluster: Cluster, owners: dict[int, int], rank: Rank) -> dict[int, str]:
    """The addresses of this host's cards. By default they are taken in XRT's order."""
    here = [
        b for b, owner in owners.items() if rank.number - rank.local_number <= owner <= rank.number
    ]
    addresses = {board: cluster.addresses[board] or str(i) for i, board in enumerate(here)}
    for board, address in addresses.items():
        if not _ADDRESS.fullmatch(address) or list(addresses.values()).count(address) > 1:
            raise InputError(
                f"Card #{board} of the cluster has the address {address!r}. Each card of a host "
                'needs its own: its number in XRT\'s list, as "1", or its PCIe address, as '
                '"0000:3b:00.1". Mend the cluster file, and plan again.'
            )
    return addresses


def _programmed(address: str, xclbin: Xclbin, seconds: float) -> Card:
    """Programs a card on another thread, since XRT's call has no time-out and ignores Ctrl-C."""
    card = TaskThread("programming").submit(partial(Card, address, xclbin))
    try:
        if not any(wait([card], SLICE_SECONDS).done for _ in slices(seconds)):
            raise DeviceError(
                f"XRT did not program the card with {xclbin.path} within {seconds:.3g} s. "
                f"{reset_advice(address)}, or restart its host."
            )
    except (DeviceError, KeyboardInterrupt):
        skip_destructors_at_exit()  # they would free what that thread is still using
        raise
    return card.result()


def open_cards(
    manifest: Manifest,
    cluster: Cluster,
    build: Path | None,
    seconds: float,
    rank: Rank,
    held: ExitStack,
) -> list[DeviceOrRank]:
    """Programs this process's cards. Returns each stage's device, or the rank that has it.

    `held` is given all that must be closed afterwards.
    """
    boards = stages_by_board(manifest)
    owners = _owners(list(boards), rank)
    addresses, xclbins = _addresses(cluster, owners, rank), {}
    for board in (board for board in boards if owners[board] == rank.number):
        with opening(boards[board]):  # no card is touched until every file is known to be right
            xclbins[board] = checked_xclbin(build, boards[board])
    devices = {}
    for board, xclbin in xclbins.items():
        with opening(boards[board]):
            card = _programmed(addresses[board], xclbin, seconds + START_SECONDS)
        held.callback(card.close)
        for stage in boards[board]:
            with opening([stage]):
                devices[stage.kernel] = BoardStage(stage, card, seconds)
    return [devices.get(stage.kernel, owners[stage.board]) for stage in manifest.stages]
