import pytest

from bapipe_hls._backends.torch.ranks import launch
from support.torch_cases import exported_case
from support.torch_plans import KeptRanks


@pytest.fixture(scope="session")
def kept_ranks():
    kept = {}
    yield kept
    for workers in kept.values():
        workers.close()


@pytest.fixture
def shared_ranks(kept_ranks, monkeypatch):
    """Each number of ranks is started once, with one thread each."""

    def workers(total):
        if total not in kept_ranks or not kept_ranks[total]._stop.alive:
            kept_ranks[total] = KeptRanks(total)
        return kept_ranks[total]

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(launch, "LocalRanks", workers)


@pytest.fixture
def exported(tmp_path_factory):
    return lambda name: exported_case(name, tmp_path_factory.getbasetemp())
