"""`bapipe train` as a process of its own, and what it leaves behind."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

BAPIPE = (sys.executable, "-m", "bapipe_hls")
PATIENCE = 120  # seconds; the machine may be busy


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def wait_until(holds, within=PATIENCE):
    deadline = time.monotonic() + within
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def processes_with(variable):
    """Those whose environment has this NAME=VALUE."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if variable.encode() in (folder / "environ").read_bytes().split(b"\0"):
                found.append(int(folder.name))
    return found


class Run:
    """Its environment is marked, so that all that it starts on this machine can be found."""

    def __init__(self, folder, arguments, launcher=BAPIPE, **environment):
        token = secrets.token_hex(8)
        self.mark = f"BAPIPE_TEST_RUN={token}"
        self.process = subprocess.Popen(
            [*launcher, *arguments.split()],
            cwd=folder,
            env=os.environ | environment | {"BAPIPE_TEST_RUN": token},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def end(self, status=0, within=PATIENCE):
        """Returns what it printed on standard error."""
        with self:
            self.output, errors = self.process.communicate(timeout=within)
        assert self.process.returncode == status, errors
        assert "Traceback" not in errors, errors
        assert not processes_with(self.mark)
        return errors


def edit_plan(source, target, workers=((0, 0), (1, 0)), **changes):
    """`workers` gives each stage a board and a region."""
    plan = json.loads(source.read_text()) | changes
    plan["model"]["path"] = str(source.parent / plan["model"]["path"])
    for stage, (board, region) in zip(plan["stages"], workers, strict=True):
        stage |= {"board": board, "region": region}
    target.write_text(json.dumps(plan))
    return target
