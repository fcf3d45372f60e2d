"""The old name of `backends`, until tests/support/rehearsals.py has moved to the new one."""

import sys

from bapipe_hls._training import backends

sys.modules[__name__] = backends
