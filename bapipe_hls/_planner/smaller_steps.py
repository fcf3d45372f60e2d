"""Changes to the batch, the micro-batches or BatchNorm under which a refused model would fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from bapipe_hls._recipe.recipe import BATCHNORM_SAMPLES, MAX_MICRO_BATCHES, Recipe

Fits = Callable[[Recipe, int | None], bool]  # by a whole search, with that many micro-batches


def smaller_steps(recipe: Recipe, trains_batchnorm: bool, fits: Fits) -> Iterator[str]:
    """For a plan whose number of micro-batches was left to the planner."""
    batch, fewest = recipe.batch, 2 if trains_batchnorm else 1
    powers = (2**n for n in range(batch.bit_length()))
    smaller = sorted(x for x in {*powers, batch - batch % BATCHNORM_SAMPLES} if fewest <= x < batch)
    if found := _largest(smaller, lambda x: fits(replace(recipe, batch=x), None)):
        yield f"with --batch {found}"
    if not trains_batchnorm:
        return
    if fits(replace(recipe, batchnorm="frozen"), None):
        yield "with --batchnorm frozen"
    sizes = [
        x
        for x in range(fewest, min(BATCHNORM_SAMPLES, batch))
        if batch % x == 0 and batch // x <= MAX_MICRO_BATCHES
    ]
    if found := _largest(sizes, lambda x: fits(recipe, batch // x)):
        yield f"with --micro-batches {batch // found} ({found} samples each, which costs accuracy)"


def _largest(rising: Sequence[int], fits: Callable[[int], bool]) -> int | None:
    """By bisection, which ends on a value that it has tried."""
    if not rising or not fits(rising[0]):
        return None
    return rising[bisect_left(rising, True, lo=1, key=lambda x: not fits(x)) - 1]
