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

    def workers(world_size):
        if world_size not in kept_ranks or not kept_ranks[world_size].is_running:
            kept_ranks[world_size] = KeptRanks(world_size)
        return kept_ranks[world_size]

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(launch, "LocalRanks", workers)


@pytest.fixture
def exported(tmp_path_factory):
    return lambda name: exported_case(name, tmp_path_factory.getbasetemp())
