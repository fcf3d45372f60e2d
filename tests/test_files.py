"""Reading and writing users' files."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from bapipe_hls import InputError
from bapipe_hls._files import read_bytes


def test_a_file_past_its_limit_is_refused_unread(tmp_path):
    (path := tmp_path / "f").write_bytes(b"abc")
    assert read_bytes(path, "plan", 3) == b"abc"
    os.truncate(path, 2**40)
    with pytest.raises(InputError, match="it has 1,099,511,627,776 bytes, and the limit is"):
        read_bytes(path, "plan")


def test_a_pipe_is_read_up_to_the_limit():
    def piped(limit):
        with subprocess.Popen(["head", "-c3000000", "/dev/zero"], stdout=subprocess.PIPE) as head:
            return read_bytes(Path(f"/dev/fd/{head.stdout.fileno()}"), "model", limit)

    assert piped(3_000_000) == bytes(3_000_000)
    with pytest.raises(InputError, match="goes on past the limit of 2,999,999 bytes"):
        piped(2_999_999)


def test_an_endless_device_is_refused_in_little_memory():
    code = (
        "import resource, pathlib; resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)\n"
        "from bapipe_hls._files import read_bytes\n"
        "read_bytes(pathlib.Path('/dev/zero'), 'model', 2**60)"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert "InputError: Cannot read the model /dev/zero: it is a pipe or a device" in ended.stderr
