"""The frames, and the agent as one file."""

import ast
import io
import struct
import subprocess
import sys
import zlib
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bapipe_hls._codegen.agent import agent_source
from bapipe_host.frames import Frame, FrameError, Kind, read_frame

frames = st.builds(Frame, st.sampled_from(Kind), st.binary(max_size=60))


def parsed(content):
    """The frames before the first fault, that fault, and the longest read that was asked for."""
    stream, found, asked = io.BytesIO(content), [], []
    try:
        while True:
            found.append(read_frame(lambda count: asked.append(count) or stream.read(count)))
    except (FrameError, EOFError) as error:
        return found, error, max(asked)


@given(st.lists(frames, max_size=4))
def test_frames_come_back_whole(sent):
    found, error, _ = parsed(b"".join(frame.encode() for frame in sent))
    assert found == sent
    assert isinstance(error, EOFError)


@given(st.lists(frames, min_size=1, max_size=4), st.data())
def test_damage_never_gives_a_wrong_frame_or_a_long_wait(sent, data):
    """Some bytes are replaced, lost or added, and the rest may be lost too."""
    whole = b"".join(frame.encode() for frame in sent)
    at = data.draw(st.integers(0, len(whole) - 1))
    rest = whole[at + data.draw(st.sampled_from([0, 1, 2, 7, len(whole)])) :]
    damaged = whole[:at] + data.draw(st.binary(max_size=7)) + rest
    found, _, longest = parsed(damaged)
    assert found == sent[: len(found)]
    assert damaged.startswith(b"".join(frame.encode() for frame in found))
    assert longest <= 60


def test_every_flipped_bit_is_refused():
    whole = Frame(Kind.CALL, b"payload").encode()
    for bit in range(8 * len(whole)):
        flipped = (int.from_bytes(whole, "little") ^ 1 << bit).to_bytes(len(whole), "little")
        found, error, _ = parsed(flipped)
        assert (found, type(error)) == ([], FrameError)


@pytest.mark.parametrize(
    ("version", "kind", "size", "cause"),
    [(2, 1, 0, "version 2, not 1"), (1, 99, 0, "kind 99"), (1, 1, 2**32 - 1, "4,294,967,295")],
)
def test_a_sound_header_that_is_not_of_this_protocol(version, kind, size, cause):
    fields = struct.pack("<4sHHII", b"\xbaPIP", version, kind, size, 0)
    with pytest.raises(FrameError, match=cause):
        read_frame(io.BytesIO(fields + struct.pack("<I", zlib.crc32(fields))).read)


def test_the_agent_needs_only_numpy_and_pynq_and_no_name_in_it_hides_another():
    tree = ast.parse(agent_source(), feature_version=(3, 10))
    modules, names = set(), Counter()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules |= {getattr(node, "module", x.name).split(".")[0] for x in node.names}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names[node.name] += 1
        elif isinstance(node, ast.Assign):
            names.update(x.id for x in ast.walk(node.targets[0]) if isinstance(x, ast.Name))
    assert modules - sys.stdlib_module_names == {"numpy", "pynq"}
    assert not modules & {"pickle", "socket"}
    assert max(names.values()) == 1


@pytest.mark.parametrize(("given", "status"), [(b"", 0), (b"not a frame at all", 1)])
def test_the_agent_ends_with_its_input(given, status, tmp_path):
    (tmp_path / "agent.py").write_bytes(agent_source())
    result = subprocess.run(
        [sys.executable, "-I", tmp_path / "agent.py"], input=given, capture_output=True, timeout=60
    )
    assert result.returncode == status
    kinds = [frame.kind for frame in parsed(result.stdout)[0]]
    assert kinds == [Kind.HELLO, Kind.ERROR][: 1 + status]
