"""Finds the form in which a model trains fastest on FPGAs, once its state lies in DRAM.

Each form has to be compiled before anything is known of it, so only a few can be tried. The search
takes the first that fits, and then changes one choice at a time for as long as its estimate falls.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from bapipe_hls._fpga.passes.tiles import BandError
from bapipe_hls._planner.fpga_model.cost_model import FpgaCostModel
from bapipe_hls._planner.fpga_model.search_space import (
    LADDER,
    WIDEST_TRIED,
    FpgaSearchSpace,
    Thrift,
)
from bapipe_hls._planner.search.best_first import GLANCE, most_promising
from bapipe_hls._planner.search.request import Request
from bapipe_hls._planner.search.rewrites import without_clashes

_MOST_BANDS = 4  # times the usual size
# The work of improving on the first form, in instructions compiled. Each form counts some extra.
_MOST_WORK, _WORK_OF_A_FORM = 38_000, 2_500
_BUILDS = 2  # the work that is set aside for the whole search, in compilations of a form
# The shares of a step that it is worth to do without lean stages, to halve the number of
# micro-batches, and to halve the bands, which leaves room for weights that would be paged.
_LEAN_PENALTY, _HALVING_PENALTY, _BAND_PENALTY = 0.01, 0.01, 0.01
_WORTH_A_CHANGE = 0.995
_USUAL_ERROR = 1.1  # by which a step may be longer than its estimate
_MOST_FOUND = 2  # forms that are searched in full, and fit
_HOPELESS = 1.5  # times the step to beat


class Form(NamedTuple):
    lanes: int
    samples: int  # in a micro-batch
    band_factor: float  # times the usual band size
    thrift: Thrift
    parts: int  # no layer's weights take more than one of this many parts of a region


def _between(ratio: float, form: Form) -> Form | None:
    """With a band size that is no power of two, unless it has one already."""
    is_round = math.log2(form.band_factor).is_integer()
    return form._replace(band_factor=ratio * form.band_factor) if is_round else None


class Compiled(NamedTuple):
    space: FpgaSearchSpace  # with the splits that the form needs
    cost_model: FpgaCostModel


class Forms:
    """`compiled` may be shared with searches of the same model for like clusters.

    Unless it `improves`, it stops at the first form that fits.
    """

    def __init__(
        self,
        space: FpgaSearchSpace,
        request: Request,
        compiled: dict[object, Compiled | None],
        improves: bool = True,
    ) -> None:
        self._space, self._request, self._compiled = space, request, compiled
        self._seconds: dict[Form, float] = {}  # estimated
        self._searched: set[Form] = set()
        self._work_left = _MOST_WORK * improves
        doubled = (2 * n for n in request.sizes[1:] if space.recipe.batch % (2 * n) == 0)
        self._sizes = sorted({*request.sizes, *(n for n in doubled if n < request.sizes[0])})
        # Only weights that may be paged can make room for a large window.
        self._thrifts = list(Thrift)[Thrift.ROOMY if request.spill_weights else Thrift.PLAIN :]
        self._rungs = self._ladder()

    @property
    def tried(self) -> list[FpgaCostModel]:
        return list(dict.fromkeys(x.cost_model for x in map(self.compiled, self._seconds) if x))

    def most_promising(self, to_beat: float) -> Form | None:
        """The form to search in full, or None if none is left that might beat the rest."""
        while not (best := self._best()):
            if not (rung := next(self._rungs, None)):
                return None
            self._estimate(rung)
        found = sum(math.isfinite(self._seconds[form]) for form in self._searched)
        if found >= _MOST_FOUND or self._seconds[best] > _HOPELESS * to_beat:
            return None
        while best not in self._searched and (better := self._improved(best)) != best:
            best = better
        return None if best in self._searched else best

    def settle(self, form: Form, seconds: float) -> None:
        """Takes the result of a whole search, which is infinite if nothing fitted after all.

        Another form is then searched only if it looked clearly better than this one turned out.
        """
        self._seconds[form] = max(self._seconds[form], seconds / _USUAL_ERROR)
        self._searched.add(form)

    def compiled(self, form: Form) -> Compiled | None:
        """None if some layer has no bands of that size."""
        if form not in self._compiled:
            self._compiled[form] = self._compile(form)
        return self._compiled[form]

    def _compile(self, form: Form) -> Compiled | None:
        space = self._space.with_state_in_dram(self._request.spill_weights, form.thrift)
        splits = space.needed_splits(form.parts) if self._request.split_layers else {}
        splits = without_clashes(space.names, splits)
        # Other forms may come to the same.
        band_values = space.band_values(form.lanes, form.band_factor)
        key = form.lanes, form.samples, band_values, form.thrift, *splits.items()
        if key not in self._compiled:
            space = space.split(splits) if splits else space
            try:
                found = Compiled(space, space.cost_model(form.samples, form.lanes, band_values))
            except BandError:
                found = None
            self._compiled[key] = found
        return self._compiled[key]

    def _estimate(self, form: Form) -> None:
        if form not in self._seconds:
            compiled, found = self.compiled(form), None
            if compiled and compiled.cost_model not in self.tried:
                found = most_promising(self._request.configurations([compiled.cost_model]), GLANCE)
            self._seconds[form] = found[1].seconds if found else math.inf

    def _score(self, form: Form) -> float:
        halvings = math.log2(self._request.sizes[0] / form.samples)
        penalty = _LEAN_PENALTY * (form.thrift is Thrift.LEAN) + _HALVING_PENALTY * halvings
        penalty += _BAND_PENALTY * math.log2(max(form.band_factor, 1))
        return self._seconds[form] * (1 + penalty)

    def _best(self) -> Form | None:
        fitting = (form for form, seconds in self._seconds.items() if math.isfinite(seconds))
        return min(fitting, key=self._score, default=None)

    def _ladder(self) -> Iterator[Form]:
        """Forms that need less and less of the chip."""
        space, least = self._space, self._sizes[0]
        parts = space.with_state_in_dram(self._request.spill_weights).usual_parts
        widths, usual = space.lanes_with_dram[:WIDEST_TRIED], space.usual_samples(self._sizes)
        rungs = [((1.0, x), lanes, usual) for lanes in widths[:1] for x in self._thrifts]
        for first in range(0, len(LADDER), 2):
            rungs += [(x, lanes, least) for lanes, x in product(widths, LADDER[first : first + 2])]
        for (factor, thrift), lanes, samples in rungs:
            form = Form(lanes, samples, factor, thrift, parts)
            if not any(self._rules_out(x, form) for x in self._seconds):
                yield form

    def _rules_out(self, failed: Form, form: Form) -> bool:
        """Whether the one has failed for a reason that holds for the other too."""
        if failed.lanes != form.lanes:
            return False
        if not (compiled := self.compiled(failed)):
            is_alike = (failed.thrift is Thrift.LEAN) == (form.thrift is Thrift.LEAN)
            return is_alike and form.band_factor < failed.band_factor
        costs, request = compiled.cost_model, self._request
        if not any(np.isfinite(costs.layer_seconds(x)).all() for x in request.cluster.workers):
            return True
        configs = request.configurations([costs]) if failed.samples == form.samples else []
        return bool(configs) and not any(costs.fits_dram(x.weakest, x.demands) for x in configs)

    def _improved(self, best: Form) -> Form:
        """Tries each change in turn, and goes on with one for as long as it helps."""
        for change in self._changes():
            while (form := change(best)) and self._may_try(form, best):
                self._estimate(form)
                if self._score(form) >= _WORTH_A_CHANGE * self._score(best):
                    break
                best = form
        return best

    def _may_try(self, form: Form, like: Form) -> bool:
        """It takes the work from what is left."""
        if form in self._seconds:
            return form not in self._searched
        compiled = self.compiled(like)
        tasks = compiled.cost_model.tasks if compiled else 0
        if (work := _WORK_OF_A_FORM + tasks) + _BUILDS * tasks > self._work_left:
            return False
        self._work_left -= work
        return True

    def _changes(self) -> list[Callable[[Form], Form | None]]:
        """Those that most often help come first."""

        def stepped(field: str, values: list[float], step: int) -> Callable[[Form], Form | None]:
            following = dict(zip(values[::step], values[::step][1:], strict=False))
            return lambda form: (
                form._replace(**{field: following[own]})  # type: ignore[arg-type]
                if (own := getattr(form, field)) in following
                else None
            )

        sizes: list[float] = list(self._sizes)
        widths: list[float] = sorted(self._space.lanes_with_dram)
        factors = [_MOST_BANDS / 2**n for n in reversed(range(7))]
        return [
            stepped("samples", sizes, 1),
            stepped("band_factor", factors, 1),
            stepped("lanes", widths, 1),
            stepped("band_factor", factors, -1),
            stepped("samples", sizes, -1),
            partial(_between, 3 / 4),
            partial(_between, 3 / 2),
            stepped("lanes", widths, -1),
            stepped("parts", [2, 4, 8], -1),
            stepped("thrift", list(self._thrifts), 1),
            stepped("thrift", list(self._thrifts), -1),
        ]
