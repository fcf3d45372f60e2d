"""A model that is too large for one file."""

import hashlib
import shutil

import numpy as np
import pytest

import bapipe_hls as bp
from bapipe_hls._frontend import saving as writing
from support.designs import forced_plan
from support.graphs import mlp_data, run_onnxruntime, small_mlp


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SINGLE_FILE_BYTES", 100)
    monkeypatch.setattr(writing, "_SMALL_BYTES", 50)
    return bp.load(small_mlp(tmp_path / "mlp.onnx"))


def test_it_is_saved_with_one_side_file_that_is_as_private_as_itself(model, tmp_path):
    (path := tmp_path / "out.onnx").touch(0o600)
    x, y = mlp_data(4)
    with bp.Trainer(forced_plan(model, 4, 2, cuts=[2]), lr=0.1) as trainer:
        trainer.save(path)
        first = trainer.predict(x)
        moved = path.rename(tmp_path / "moved.onnx")
        path.touch(0o600)
        for _ in range(2):
            trainer.step(x, y)
            trainer.save(path)
        np.testing.assert_allclose(run_onnxruntime(path, x), trainer.predict(x), atol=1e-5)
    np.testing.assert_allclose(run_onnxruntime(moved, x), first, atol=1e-5)
    assert [side.stat().st_mode & 0o777 for side in tmp_path.glob("*.data")] == [0o600] * 2


def test_a_side_file_that_the_input_shares_with_the_output_stays(model, tmp_path):
    writing.write_model(tmp_path / "out.onnx", model._proto)
    copy = shutil.copy(tmp_path / "out.onnx", tmp_path / "copy.onnx")
    with bp.Trainer(forced_plan(before := bp.load(copy), 4, 2, cuts=[2]), lr=0.1) as trainer:
        trainer.step(*mlp_data(4))
        trainer.save(tmp_path / "out.onnx")
    assert bp.load(copy)._digest == before._digest


def test_the_digest_is_the_one_that_load_finds(model, tmp_path, monkeypatch):
    before = model._proto.SerializeToString(deterministic=True)
    digest = writing.write_model(tmp_path / "out.onnx", model._proto)
    loaded = bp.load(tmp_path / "out.onnx")
    assert (digest, len(loaded._files)) == (loaded._digest, 2)
    monkeypatch.undo()
    assert writing.digest_of(model._proto) == hashlib.sha256(before).hexdigest()
