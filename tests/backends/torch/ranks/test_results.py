"""What ranks tell each other arrives as it was sent, and can run no code."""

import io
import pickle

import numpy as np
import pytest

from bapipe_hls._backends.torch.ranks.torchrun import decode_result, encode_result
from bapipe_hls._backends.torch.worker import RunResult
from bapipe_hls._graph.weights import Weight


def test_results_keep_their_types_and_bits():
    weight = Weight.of('a\n"b', (2, 3)).transposed((1, 0))
    plain = [
        None,
        {4: {"x"}, (1, 2): []},
        weight,
        RunResult(1, True, loss=float("inf")),
        0.1,
        "array",
    ]
    assert repr(decode_result(encode_result(plain))) == repr(plain)
    arrays = [np.float32([[-0.0, np.nan], [1e-45, 3]]).T, np.zeros((0, 2)), np.array(7)]
    for found, sent in zip(decode_result(encode_result(arrays)), arrays, strict=True):
        assert (found.dtype, found.shape) == (sent.dtype, sent.shape)
        assert found.tobytes() == sent.tobytes()


def test_a_pickle_is_refused_unread(tmp_path):
    class Toucher:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    objects = io.BytesIO()
    np.save(objects, np.array([Toucher()], object))
    for message in (pickle.dumps(Toucher()), b'[1, ["array"]]\n' + objects.getvalue()):
        with pytest.raises(ValueError, match="sent a result that cannot be read"):
            decode_result(message)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    "message",
    [b"", b"[2, null]\n", b'[1, ["Path", "x"]]\n', b"[" * 10**5, encode_result(np.ones(4))[:-1]],
    ids=["empty", "another version", "another class", "too deep", "cut short"],
)
def test_what_cannot_be_read(message):
    with pytest.raises(ValueError, match="the same version of bapipe-hls"):
        decode_result(message)
