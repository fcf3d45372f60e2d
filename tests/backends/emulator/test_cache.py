"""A library in the cache is used again while it is whole, and built again when it is not."""

import ctypes
import subprocess

import pytest

import bapipe_hls as bp
from bapipe_hls._backends.emulator.compiler import build_all, cached_library, find_compiler
from bapipe_hls._backends.emulator.devices import load_library
from support.designs import forced_plan, sources_of
from support.graphs import mlp_data

DAMAGE = {
    "empty": lambda content, _: b"",
    "cut short": lambda content, _: content[: len(content) // 2],
    "a hole": lambda content, _: content[:4096] + bytes(4096) + content[8192:],
    "another library": lambda _, other: other,
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BAPIPE_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("damage", DAMAGE)
def test_only_a_damaged_library_is_built_again(damage):
    builds = []

    def build(folder):
        builds.append(folder)
        subprocess.run([*find_compiler().command, "-shared", "a.cpp"], cwd=folder, check=True)
        return folder / "a.out"

    def library(answer):
        return cached_library({"a.cpp": b"int answer = %d;" % answer}, {}, build)

    path, other = library(1), library(2)
    assert (library(1), len(builds)) == (path, 2)
    path.write_bytes(DAMAGE[damage](path.read_bytes(), other.read_bytes()))
    assert (library(1), len(builds)) == (path, 3)
    assert ctypes.c_int.in_dll(loaded := load_library(path), "answer").value == 1, loaded


def test_training_with_a_truncated_kernel(mlp_file):
    plan = forced_plan(bp.load(mlp_file), 4, 2, widths=(1, 1, 1))

    def loss():
        with bp.Trainer(plan, lr=0.1) as trainer:
            return trainer.step(*mlp_data(4))

    expected, (library,) = loss(), build_all(sources_of(plan), checked=False)
    library.write_bytes(library.read_bytes()[:8192])
    assert loss() == expected
