import os

import numpy as np
import pytest

from bapipe_hls._demo import digits
from support import rehearsals


@pytest.fixture(scope="session")
def require():
    """CI sets BAPIPE_REQUIRE_RIGS, so that a missing tool cannot pass unseen."""

    def check(present, reason):
        if not present:
            (pytest.fail if os.environ.get("BAPIPE_REQUIRE_RIGS") else pytest.skip)(reason)

    return check


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's model and digits; plan.json is for two U250s."""
    folder = tmp_path_factory.mktemp("demo")
    (folder / "model.onnx").write_bytes(digits.untrained_cnn(seed=0).SerializeToString())
    rehearsals.demo_plan(folder, folder)
    data = digits.digits()[0][:56]
    np.savez(folder / "data.npz", **data.inputs, y=data.targets)
    return folder


@pytest.fixture(scope="session")
def emulated(demo):
    """What every rig must train to, bit for bit."""
    return rehearsals.trained(demo, demo, "emu")
