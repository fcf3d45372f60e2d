"""Import does work in proportion to the graph. Calls are counted, since clocks are noisy."""

import cProfile

import pytest

import bapipe_hls as bp
from bapipe_hls._frontend.importer import import_graph
from import_scaling import CHAINS, write_chain


@pytest.mark.parametrize("kind", CHAINS)
def test_ten_times_the_nodes_take_about_ten_times_the_calls(kind, tmp_path):
    def calls(blocks):
        path = write_chain(tmp_path / "m.onnx", kind, blocks)
        with cProfile.Profile() as profile:
            import_graph(bp.load(path), {})
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)  # what is imported on first use does not count
    assert 7 < calls(600) / calls(60) < 12
