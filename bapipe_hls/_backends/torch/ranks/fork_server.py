"""The program behind `LocalRanks`. It imports torch once, forks the ranks, and ends them."""

import importlib
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from torch import distributed

from bapipe_hls._backends.torch.ranks.context import BEAT_SECONDS, RankContext
from bapipe_hls._backends.torch.ranks.local import beats_in, statuses_in
from bapipe_hls._executor.peers import Rank
from bapipe_host.packing import Array

# Each rank would otherwise import these for itself. Autograd wants the last at its first use.
_NEEDED_LATER = ("bapipe_hls._backends.torch.backend", "torch.fx.experimental.symbolic_shapes")


def _beat(folder: Path, rank: int, parent: int) -> None:
    beats = beats_in(folder)
    while os.getppid() == parent:
        beats[rank] += np.uint64(1)
        time.sleep(BEAT_SECONDS)
    os._exit(1)


def _serve(folder: Path, rank: Rank, connection: Connection) -> None:
    """Answers each task with its result, or with its error in words."""
    threading.Thread(target=_beat, args=(folder, rank.number, os.getppid()), daemon=True).start()
    meeting = f"file://{folder / 'store'}"
    distributed.init_process_group("gloo", meeting, rank=rank.number, world_size=rank.total)
    context = RankContext(rank)
    while True:
        try:
            connection.send((connection.recv()(context), None))
        except (EOFError, ConnectionError):
            return
        except Exception as error:
            connection.send((None, f"{type(error).__name__}: {error}"))


def _record_end(process: int, connection: Connection, record: Array) -> None:
    """It leaves the process unreaped, so that its id is not given to another."""
    with connection, suppress(ChildProcessError):
        end = os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)
        assert end
        record[:] = True, end.si_status if end.si_code == os.CLD_EXITED else -end.si_status


def main(folder: Path, descriptors: list[int]) -> None:
    connections: list[Connection] = [Connection(descriptor) for descriptor in descriptors]
    ranks = []
    for name in _NEEDED_LATER:
        importlib.import_module(name)
    for number, own in enumerate(connections):
        if not (process := os.fork()):
            try:
                for other in connections[:number] + connections[number + 1 :]:
                    other.close()
                _serve(folder, Rank(number, len(connections), number), own)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        ranks.append(process)
    for process, own, record in zip(ranks, connections, statuses_in(folder), strict=True):
        threading.Thread(target=_record_end, args=(process, own, record), daemon=True).start()
    sys.stdin.buffer.read(1)  # a byte, or the end of the process that started this one
    for process in ranks:
        os.kill(process, signal.SIGKILL)
    for process in ranks:
        os.waitpid(process, 0)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # torch's clean-up takes a good part of a second


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(int, sys.argv[2:])))
