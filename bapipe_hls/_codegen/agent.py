"""The agent for Zynq and Kria boards as one file: `bapipe_host` as a zip application."""

import io
import zipapp
import zipfile
from functools import cache
from importlib import resources

_MAIN = b"from bapipe_host.agent import main\n\nmain()\n"


@cache
def agent_archive() -> bytes:
    """Python runs it under any name, as in `python3 agent.py`."""
    modules = (x for x in resources.files("bapipe_host").iterdir() if x.name.endswith(".py"))
    files = {f"bapipe_host/{x.name}": x.read_bytes() for x in modules} | {"__main__.py": _MAIN}
    # Given a folder, zipapp would record each file's time, and the bytes would differ every run.
    plain, runnable = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(plain, "w") as archive:
        for name, content in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), content)
    plain.seek(0)
    zipapp.create_archive(plain, runnable, interpreter="/usr/bin/env python3")
    return runnable.getvalue()


def agent_loader() -> str:
    """One line for `python -c`, which reads the archive from its standard input and runs it.

    The file is gone before the agent starts, so that even a killed agent leaves nothing behind.
    """
    return (
        "import sys, tempfile; file = tempfile.NamedTemporaryFile(); "
        f"file.write(sys.stdin.buffer.read({len(agent_archive())})); file.flush(); "
        "sys.path.insert(0, file.name); from bapipe_host.agent import main; "
        "del sys.path[0]; file.close(); main()"
    )
