"""Reading and writing users' files."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from bapipe_hls import InputError
from bapipe_hls._files import check_output, read_bytes, replacing, write_atomically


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


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("kept", [0o600, 0o640, 0o755])
def test_a_replaced_file_has_its_mode_from_the_first_byte_on(kept, tmp_path):
    (path := tmp_path / "f").write_bytes(b"old")
    path.chmod(kept)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    (link := tmp_path / "link").symlink_to(path)
    with replacing(link) as file:
        assert [mode(partial) for partial in tmp_path.glob(".*.partial")] == [kept]
        file.write(b"new")
    assert (path.read_bytes(), mode(path), link.is_symlink()) == (b"new", kept, True)
    assert (path.stat().st_uid, path.stat().st_gid) == owner


def test_a_new_file_follows_the_umask_and_a_failed_write_leaves_the_old_one(tmp_path):
    (tmp_path / "plain").touch()
    write_atomically(path := tmp_path / "a" / ("é" * 127), b"old")
    assert mode(path) == mode(tmp_path / "plain")
    with pytest.raises(TypeError):
        write_atomically(path, "not bytes")
    assert [x.read_bytes() for x in path.parent.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("/proc/nowhere/f", "/proc is not a folder that you can write to"),
        ("/dev/full", "No space left"),
        ("link", "loop|levels of symbolic"),
        (f"new/{'n' * 300}/f", "too long"),
        ("input/f", "not a folder"),
        ("hard", "also an input"),
        ("later/../later/f", "also an input"),
        (".", "is a folder"),
    ],
)
def test_an_output_is_tried_through_its_link(target, cause, tmp_path):
    (tmp_path / "input").touch()
    (tmp_path / "hard").hardlink_to(tmp_path / "input")
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(InputError, match=cause):
        check_output(tmp_path / "link", tmp_path / "input", tmp_path / "later/f")
    check_output(tmp_path / "new/folder/f", tmp_path / "input")
    assert sorted(x.name for x in tmp_path.iterdir()) == ["hard", "input", "link"]


@pytest.mark.parametrize("name", ["carrier.toml", "LAB.TOML", "checkpoint.safetensors"])
def test_no_output_replaces_a_board_file_or_a_checkpoint_that_it_does_not_read(name, tmp_path):
    (tmp_path / name).write_text("kept")
    with pytest.raises(InputError, match="a board file, a cluster file or a checkpoint"):
        check_output(tmp_path / name)
