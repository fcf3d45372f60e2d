"""Checkpoints of version 1 resume, though the importer now chooses other tensors to train.

Each folder of version_1/models has a model, and what release 96d7340 made of it: the checkpoint
after three steps of Adam, and in most the data and the prediction at that point.
"""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from safetensors.numpy import load_file

import bapipe_hls as bp
from bapipe_hls._training.checkpoint import read_checkpoint, write_checkpoint
from support.designs import forced_plan
from support.steps import reference_trainer

MODELS = Path(__file__).parent / "version_1" / "models"
NEWLY_TRAINED = {"deleted_bias": "0.bias", "log_std": "log_std"}
NEWLY_FROZEN = {
    "held_batchnorm": ["1.running_mean", "1.running_var"],
    "keras": ["model/normalization/truediv_recip:0"],
    "scikit_learn": ["Ad_Addcst1", "Mu_Mulcst1", "transform_matrix"],
}


def opened(path, **options):
    plan = forced_plan(bp.load(path), 4, 4, optimizer="adam", loss="mse", **options)
    return reference_trainer(plan, lr=0.02)


def data(case):
    arrays = np.load(MODELS / case / "data.npz")
    return arrays["x"], arrays["y"], arrays["prediction"]


def tensors(folder):
    return load_file(folder / "checkpoint.safetensors")


def resume(trainer, folder):
    """Returns the notices."""
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        trainer.load_checkpoint(folder)
    return [str(notice.message) for notice in notices]


@pytest.mark.parametrize("case", [*NEWLY_TRAINED, *NEWLY_FROZEN, "merged_statistics"])
def test_it_predicts_as_the_release_did(case):
    x, _, prediction = data(case)
    with opened(MODELS / case / "model.onnx") as trainer:
        resume(trainer, MODELS / case)
        assert trainer.steps == 3
        np.testing.assert_allclose(trainer.predict(x), prediction, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("case", "name"), NEWLY_TRAINED.items())
def test_a_newly_trained_tensor_starts_from_the_model_with_zero_moments(case, name, tmp_path):
    with opened(MODELS / case / "model.onnx") as trainer:
        start = np.asarray(trainer.state_dict()[name])
        (notice,) = resume(trainer, MODELS / case)
        assert f"did not train {name!r}" in notice
        trainer.save_checkpoint(tmp_path)
        trainer.step(*data(case)[:2])
        assert (np.asarray(trainer.state_dict()[name]) != start).all()
    added = {f"value/{name}": start, f"exp_avg/{name}": 0 * start, f"exp_avg_sq/{name}": 0 * start}
    np.testing.assert_equal(tensors(tmp_path), tensors(MODELS / case) | added)


@pytest.mark.parametrize(("case", "names"), NEWLY_FROZEN.items())
def test_a_newly_frozen_tensor_keeps_its_saved_value_for_good(case, names, tmp_path):
    model, (x, y, _) = MODELS / case / "model.onnx", data(case)
    with opened(model) as trainer:
        (notice,) = resume(trainer, MODELS / case)
        assert all(repr(name) in notice for name in names)
        trainer.step(x, y)
        trainer.save_checkpoint(tmp_path)
        trainer.save(tmp_path / "trained.onnx")
        next_loss = trainer.step(x, y)
    expected = {name: tensors(MODELS / case)[f"value/{name}"] for name in names}
    for path in (model, tmp_path / "trained.onnx"):
        with opened(path) as trainer:
            assert resume(trainer, tmp_path) == []
            assert trainer.step(x, y) == next_loss
            trainer.save(tmp_path / "again.onnx")
            state = trainer.state_dict()
        stored = onnx.load(tmp_path / "again.onnx").graph.initializer
        for found in (state, {tensor.name: numpy_helper.to_array(tensor) for tensor in stored}):
            np.testing.assert_equal({name: np.asarray(found[name]) for name in names}, expected)


def test_constants_are_computed_again_from_a_newly_frozen_tensor(tmp_path):
    """A whitening PCA divides by the root of its variances, which --unfreeze could train."""
    folder, (x, _, before) = MODELS / "scikit_learn", data("scikit_learn")
    with opened(folder / "model.onnx") as trainer:
        variances = 4 * np.asarray(trainer.state_dict()["explained_variance"])
        saved = read_checkpoint(folder)
        values = saved.values | {"explained_variance": variances}
        write_checkpoint(tmp_path, replace(saved, values=values))
        resume(trainer, tmp_path)
        trainer.save(tmp_path / "trained.onnx")
        found = trainer.predict(x)
    with opened(tmp_path / "trained.onnx") as trainer:
        np.testing.assert_array_equal(found, trainer.predict(x))
    assert not np.allclose(found, before, atol=1e-3)


def test_copies_that_are_now_tied_go_on_from_their_mean(tmp_path):
    folder = MODELS / "folded_twice"
    with opened(folder / "model.onnx") as trainer:
        (notice,) = resume(trainer, folder)
        trainer.save_checkpoint(tmp_path)
    old, new = tensors(folder), tensors(tmp_path)
    first, second = sorted(key for key, x in old.items() if x.shape == (4, 4) and "value/" in key)
    assert f"several copies of {first.removeprefix('value/')!r}" in notice
    for group in ("value", "exp_avg", "exp_avg_sq"):
        kept, dropped = (key.replace("value", group) for key in (first, second))
        old[kept] = (old[kept] + old.pop(dropped)) / 2
    np.testing.assert_equal(new, old)


def test_a_transposed_copy_that_is_now_tied_enters_the_mean(tmp_path):
    folder = MODELS / "tied_head"
    with opened(folder / "model.onnx") as trainer:
        (notice,) = resume(trainer, folder)
        trainer.save_checkpoint(tmp_path)
    assert "several copies of '0.weight'" in notice
    old = tensors(folder)
    for key, found in tensors(tmp_path).items():
        (copy,) = (x for name, x in old.items() if name.startswith(key.replace("0.weight", "onnx")))
        np.testing.assert_array_equal(found, (old[key] + copy.T) / 2)


def test_copies_stay_apart_on_the_file_that_the_release_saved():
    x, _, prediction = data("folded_twice")
    with opened(MODELS / "folded_twice" / "trained.onnx") as trainer:
        assert resume(trainer, MODELS / "folded_twice") == []
        np.testing.assert_allclose(trainer.predict(x), prediction, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("case", "model", "options"),
    [
        ("keras", "deleted_bias", {}),
        ("log_std", "folded_twice", {}),
        ("deleted_bias", "deleted_bias", {"freeze": ("2.bias",)}),
        ("scikit_learn", "scikit_learn", {"freeze": ("transform_matrix",)}),
        ("scikit_learn", "scikit_learn", {"unfreeze": ("mean",)}),
        ("log_std", "log_std", {"unfreeze": ("log_std",)}),
        ("held_batchnorm", "held_batchnorm", {"batchnorm": "frozen"}),
    ],
)
def test_another_model_or_other_options_are_refused(case, model, options):
    with (
        opened(MODELS / model / "model.onnx", **options) as trainer,
        pytest.raises(bp.InputError, match="another model, or other --freeze"),
    ):
        trainer.load_checkpoint(MODELS / case)


@pytest.mark.parametrize("name", ["4.weight", "4.running_mean"])
def test_one_that_lacks_a_tensor_for_no_known_reason_is_refused(name, tmp_path):
    """As it would if the run had had --freeze or --batchnorm frozen."""
    saved = read_checkpoint(MODELS / "held_batchnorm")
    values = {key: value for key, value in saved.values.items() if key != name}
    write_checkpoint(tmp_path, replace(saved, values=values))
    with (
        opened(MODELS / "held_batchnorm" / "model.onnx") as trainer,
        pytest.raises(bp.InputError, match=f"other --freeze.*{name}"),
    ):
        trainer.load_checkpoint(tmp_path)
