"""The exchange through which the processes of a run agree, over real gloo."""

import random
from functools import partial
from itertools import product

import pytest

from bapipe_hls._backends.torch.ranks import launch
from bapipe_hls._backends.torch.ranks.host_links import FRAME_BYTES, LENGTH_BYTES
from support.rank_tasks import exchange_without_the_second, exchanged

pytestmark = [pytest.mark.usefixtures("shared_ranks"), pytest.mark.xdist_group("torch ranks")]


def test_every_mixture_of_contents_that_fit_one_message_and_that_do_not():
    fits, draw = FRAME_BYTES - LENGTH_BYTES, random.Random(0)
    mixtures = product((0, fits, fits + 1, 100_000), repeat=3)
    rounds = [list(map(draw.randbytes, sizes)) for sizes in mixtures]
    found = launch.LocalRanks(3).run(lambda _: partial(exchanged, rounds=rounds), "012", "")
    assert found == [rounds] * 3


def test_a_process_that_does_not_answer_is_named_with_what_it_runs():
    error, _ = launch.LocalRanks(2).run(lambda _: exchange_without_the_second, "01", "")
    assert error.startswith("Process 0 could not reach process 1 (second). See what")
