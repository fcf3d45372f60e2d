"""The fast build is right under each compiler, and with each set of instructions."""

import platform
import shutil
import subprocess
from itertools import product

import pytest
from torch import nn

import bapipe_hls as bp
from bapipe_hls._backends.emulator.compiler import build_all, find_compiler
from bapipe_hls._backends.emulator.devices import CheckedDevice, connected
from bapipe_hls._codegen.golden import trial_for
from bapipe_hls._codegen.manifest import manifest_of
from bapipe_hls._planner.plan import design_of
from bapipe_hls._training.run import TrainingRun
from bapipe_hls._verify.comparison import Exercise
from bapipe_hls._verify.fast_build import digested, fast_build_faults
from support import models
from support.autograd import assert_match, autograd, pipeline_gradients, random_data
from support.designs import sources_of
from support.engines import seeded_engine

pytestmark = pytest.mark.usefixtures("as_users_compile")
LEVELS = ["x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4"]
BUILDS = list(product(["g++", "clang++"], LEVELS))


def has_level(level):
    """As glibc's loader finds."""
    if platform.machine() != "x86_64":
        return False
    said = subprocess.check_output(["/lib64/ld-linux-x86-64.so.2", "--help"], text=True)
    return level == "x86-64" or f"{level} (supported" in said


def sweep():
    """Each build meets one of the first two engines, and in a slow run all of four."""
    for seed, (number, build) in product(range(4), enumerate(BUILDS)):
        is_quick = seed == (number + number // len(LEVELS)) % 2
        marks = [pytest.mark.xdist_group(f"engine {seed}"), *[pytest.mark.slow] * (not is_quick)]
        yield pytest.param(seed, *build, marks=marks)


@pytest.mark.parametrize(("seed", "compiler", "level"), list(sweep()))
def test_the_fast_build_has_the_checked_ones_bits(seed, compiler, level, tmp_path, monkeypatch):
    if not shutil.which(compiler) or not has_level(level):
        pytest.skip(f"this machine has no {compiler}, or its processor is not {level}")
    plan = seeded_engine(seed, tmp_path)
    kernels = sources_of(plan)
    manifest = manifest_of(design_of(plan), kernels)
    trial = trial_for(design_of(plan), manifest, 32, seed)
    exercise = Exercise(manifest, trial.values, trial.batch, design_of(plan).network.criterion)
    (device,) = connected(CheckedDevice, manifest, build_all(kernels, checked=True))
    checked = exercise.on([device])
    assert (device.take_violations(), checked.non_finite_stages) == ([], [])
    monkeypatch.setenv("CXX", f"{compiler} -march={level}")
    assert (
        fast_build_faults(exercise, build_all(kernels, checked=False), digested(checked), 0) == []
    )


def test_only_avx2_is_chosen_and_a_users_level_stands(monkeypatch):
    monkeypatch.setenv("CXX", "g++")
    assert find_compiler().command[1:] == ("-march=x86-64-v3",) * has_level("x86-64-v3")
    monkeypatch.setenv("CXX", "g++ -march=native")
    assert find_compiler().command[1:] == ("-march=native",)


def classifier(features, *layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 3))


def residual(*layers):
    return models.Function(lambda m, x: x + m.main(x), main=nn.Sequential(*layers))


def plain_batchnorm():
    return classifier(144, nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Tanh()), (2, 6, 6)


def attention():
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    return classifier(96, block), (6, 16)


def bottleneck():
    inward, middle = models.conv_norm(16, 4, 1, 1), models.conv_norm(4, 4, 3, 1)
    block = residual(inward, nn.ReLU(), middle, nn.ReLU(), models.conv_norm(4, 16, 1, 1))
    return classifier(16, block, nn.ReLU(), nn.AdaptiveAvgPool2d(1)), (16, 6, 6)


def mobilenet():
    depthwise = nn.Conv2d(24, 24, 3, padding=1, groups=24, bias=False), nn.BatchNorm2d(24)
    outward = models.conv_norm(8, 24, 1, 1), nn.ReLU6()
    block = residual(*outward, *depthwise, nn.ReLU6(), models.conv_norm(24, 8, 1, 1))
    return classifier(288, block), (8, 6, 6)


@pytest.mark.parametrize(
    "build",
    [
        plain_batchnorm,
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in (models.lenet, attention, bottleneck, mobilenet)
        ),
    ],
)
def test_ordinary_models_on_the_planners_own_engines(build):
    """These crash with AVX-512 if g++ 12 is also given flags that tune its passes and moves."""
    module, shape = models.seeded(build)
    x, y = random_data(module, shape, 8)
    model = bp.from_torch(module, x)
    plan = bp.plan(model, "zcu104", batch=8, micro_batches=2, precision="fp32")
    with TrainingRun(plan, lr=0) as run:
        run.start()
        loss, gradients = pipeline_gradients(run.backend, plan, x, y)
    expected_loss, expected = autograd(module, x, y, 4)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_match(gradients, expected)
