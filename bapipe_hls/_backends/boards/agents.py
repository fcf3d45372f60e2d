"""Puts a plan's stages on Zynq and Kria boards, each through an agent."""

import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from bapipe_hls._backends.boards.bitstreams import checked_overlay
from bapipe_hls._backends.boards.connection import Connection
from bapipe_hls._backends.boards.opening import START_SECONDS, opening
from bapipe_hls._cluster.cluster import Cluster
from bapipe_hls._errors import InputError
from bapipe_host.frames import CALL, OPENING, RESULT, Kind
from bapipe_host.manifest import Manifest
from bapipe_host.packing import Array
from bapipe_host.stage import Times

_LOGIN_SECONDS = 20.0
_GRACE_SECONDS = 5.0  # so that the agent's own time-out, which says more, comes first


class RemoteStage:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def submit(self, action: int, seed: int, incoming: Array) -> None:
        message = incoming.astype("<f4", copy=False).tobytes()
        self._connection.send(Kind.CALL, CALL.pack(action, seed) + message)

    def collect(self, outgoing: Array) -> Times:
        """The board has a clock of its own, so its times are counted back from the answer."""
        self._connection.await_frame()
        answered = time.perf_counter()
        payload = self._connection.receive(Kind.RESULT)
        if len(payload) != RESULT.size + outgoing.nbytes:
            raise self._connection.garbled(f"a result has the wrong length, {len(payload)} bytes")
        outgoing[:] = np.frombuffer(payload, "<f4", offset=RESULT.size)
        times = Times(*(answered - age for age in RESULT.unpack_from(payload)))
        return times._replace(downloaded=time.perf_counter())

    def abandon(self) -> None:
        self._connection.abandoned = True


def _ways(manifest: Manifest, cluster: Cluster) -> list[tuple[str | None, str | None]]:
    """Each stage's address and command."""
    commands = cluster.commands or (None,) * len(cluster.devices)
    ways = [(cluster.addresses[stage.board], commands[stage.board]) for stage in manifest.stages]
    for stage, way in zip(manifest.stages, ways, strict=True):
        if ways.count(way) > 1:
            raise InputError(
                f"Board #{stage.board} and another have "
                + (f"the address {way[0]!r}. " if way[0] else "no address. ")
                + "Write a cluster file that gives each board its own `address`, such as "
                '"xilinx@192.168.2.99", and plan with it.'
            )
    return ways


def open_agents(
    manifest: Manifest, cluster: Cluster, build: Path | None, seconds: float, held: ExitStack
) -> list[RemoteStage]:
    ways, overlays, connections = _ways(manifest, cluster), [], []
    for stage in manifest.stages:
        with opening([stage]):  # no board is touched until every file is known to be right
            overlays.append(checked_overlay(build, stage))
    for stage, way in zip(manifest.stages, ways, strict=True):
        with opening([stage]):
            connections.append(Connection(*way, max(seconds, _LOGIN_SECONDS)))
        held.callback(connections[-1].close)
    for connection in connections:  # all before any is waited for, as many may be out of reach
        held.callback(connection.hang_up)
    for index, (connection, overlay) in enumerate(zip(connections, overlays, strict=True)):
        with opening([manifest.stages[index]]):
            connection.greet()
            connection.send(Kind.BITSTREAM, overlay.bitstream)
            connection.send(Kind.HANDOFF, overlay.handoff)
            connection.send(Kind.OPEN, OPENING.pack(index, seconds) + manifest.to_json().encode())
    for stage, connection in zip(manifest.stages, connections, strict=True):
        with opening([stage]):
            connection.seconds = seconds + START_SECONDS
            connection.receive(Kind.READY)
            connection.seconds = seconds + _GRACE_SECONDS
    return list(map(RemoteStage, connections))
