import gc
import os
import runpy
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch
from hypothesis import settings

os.environ.setdefault("BAPIPE_CACHE", str(Path(__file__).parents[1] / "build" / "kernel-cache"))
os.environ.setdefault("BAPIPE_OPTIMIZE", "2")  # most tests compile for longer than they run
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")


def pytest_collection_finish():
    """Searching torch's objects for cycles again and again took a sixth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_terminal_summary(terminalreporter):
    """Says which tests were skipped and why, so that a green run cannot hide them."""
    files_by_reason = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", ()):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        files_by_reason[reason][report.nodeid.partition("::")[0]] += 1
    if files_by_reason:
        terminalreporter.section("skipped tests", yellow=True)
    for reason, files in sorted(files_by_reason.items()):
        terminalreporter.line(f"{files.total()} skipped: {reason}")
        for file, count in sorted(files.items()):
            terminalreporter.line(f"    {count} in {file}")


@pytest.fixture
def as_users_compile(monkeypatch):
    monkeypatch.delenv("BAPIPE_OPTIMIZE")


@pytest.fixture
def shared_onnx():
    folder = Path(__file__).parents[2] / "shared" / "data" / "onnx"
    if not folder.is_dir():
        pytest.skip("the folder of third-party ONNX files is not beside this checkout")
    return folder


@pytest.fixture
def reported_modules():
    """Functions that each give a torch module and its samples, by name."""
    path = Path(__file__).parents[2] / "shared" / "faults" / "modules.py"
    if not path.is_file():
        pytest.skip("the file of reported modules is not beside this checkout")
    return runpy.run_path(str(path))


@pytest.fixture
def mlp_file(tmp_path):
    """Six features to three classes, through layers named fc1, relu and fc2."""
    from support.graphs import small_mlp

    return small_mlp(tmp_path / "mlp.onnx")
