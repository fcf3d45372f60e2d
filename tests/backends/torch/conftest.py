import pytest

from bapipe_hls._backends.torch import launch
from support.torch_cases import exported_case
from support.torch_plans import KeptWorkers


@pytest.fixture(scope="session")
def kept_workers():
    kept = {}
    yield kept
    for workers in kept.values():
        workers.close()


@pytest.fixture
def shared_ranks(kept_workers, monkeypatch):
    """Each number of ranks is started once, with one thread each."""

    def workers(total):
        if total not in kept_workers or not kept_workers[total]._stop.alive:
            kept_workers[total] = KeptWorkers(total)
        return kept_workers[total]

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(launch, "Workers", workers)


@pytest.fixture
def exported(tmp_path_factory):
    return lambda name: exported_case(name, tmp_path_factory.getbasetemp())
