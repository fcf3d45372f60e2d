"""The memory that a range of layers needs on a GPU or CPU, besides the weights and their state."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bapipe_hls._planner.cost_model import running_totals
from bapipe_hls._planner.gpu_model.profile import Profile
from bapipe_hls._schedules.actions import Action, Kind, last_pass


class Load(NamedTuple):
    """The micro-batches that a stage holds between two of its passes."""

    whole: int  # with all their activations; the one that runs is among them
    waiting: int = 0  # that wait only for their weights' gradients


def loads_of(actions: Iterable[Action]) -> set[Load]:
    """Every load under which a stage runs a forward or a backward pass."""
    actions, whole, waiting, found = list(actions), 0, 0, set()
    splits = last_pass(actions) is Kind.WEIGHTS
    for kind in (action.kind for action in actions):
        whole, waiting = whole + (kind is Kind.FORWARD), waiting - (kind is Kind.WEIGHTS)
        if kind in (Kind.FORWARD, Kind.BACKWARD):
            found.add(Load(whole, waiting))
        if kind is Kind.BACKWARD:
            whole, waiting = whole - 1, waiting + splits
    return found


class _RangeMaximum:
    """The largest of any range of some values, from a table of ranges of power-of-two lengths."""

    def __init__(self, values: NDArray[np.float64]) -> None:
        rows = [np.append(values, values[-1])]
        while (half := 2 ** (len(rows) - 1)) * 2 <= len(values):
            rows.append(np.maximum(rows[-1], np.append(rows[-1][half:], rows[-1][-half:])))
        self._rows = np.array(rows)

    def within(self, first: Any, end: Any) -> Any:
        row = np.frexp(np.maximum(end - first, 1))[1] - 1
        return np.maximum(self._rows[row, first], self._rows[row, end - (1 << row)])


class Footprint:
    """In bytes. `first` and `end` are positions between layers, as numbers or as arrays."""

    def __init__(self, profile: Profile) -> None:
        nodes = profile.nodes
        self.kept = running_totals(x.kept_bytes for x in nodes)
        self._waiting = running_totals(
            x.kept_bytes if x.waiting_bytes is None else x.waiting_bytes for x in nodes
        )
        early, late = np.array([x.halves_scratch_bytes or (x.scratch_bytes, 0) for x in nodes]).T
        self._whole = _RangeMaximum(self.kept[1:] + [x.scratch_bytes for x in nodes])
        self._early = _RangeMaximum(self.kept[1:] + early - self._waiting[1:])
        self._late = _RangeMaximum(self._waiting[1:] + late)
        # A profile without measured scratch space needs far simpler formulas.
        self.is_plain = not any(x.scratch_bytes or x.waiting_bytes is not None for x in nodes)
        made = {name: (-1, size, False) for name, size in profile.input_bytes.items()}
        made |= {x.name: (i, x.output_bytes, x.has_gradient) for i, x in enumerate(nodes)}
        last_read = {name: i for i, node in enumerate(nodes) for name in node.sources}
        self.activations, self.gradients = np.zeros((2, len(nodes) + 1))  # across each cut
        for name, reader in last_read.items():
            maker, size, has_gradient = made[name]
            self.activations[maker + 1 : reader + 1] += size
            self.gradients[maker + 1 : reader + 1] += size * has_gradient
        self._inputs = self.activations.copy()
        self._inputs[0] *= not profile.shares_batch
        # What waits for a weight's gradient includes the layer's input, which may lie in the batch.
        lent = profile.input_bytes if profile.shares_batch else {}
        self._lent = running_totals(
            min(x.waiting_bytes or 0, sum(lent.get(name, 0) for name in x.sources)) for x in nodes
        )
        # Before a stage, an activation comes while a gradient leaves; after it, a gradient comes.
        self._before = (self.activations + self.gradients) * profile.counts_buffers
        self._before[0], self._after = 0, self.gradients * (1 + profile.counts_buffers)

    def peak(self, first: Any, end: Any, load: Load, recomputes: bool, splits: bool) -> Any:
        """The peak under one load.

        A stage holds its inputs, its messages, what its other micro-batches keep, and the most that
        the running one needs at any layer.
        """
        whole = 1 if recomputes else load.whole
        inputs = (load.whole + load.waiting * self.is_plain) * self._inputs[first]
        at_first = whole * self.kept[first] + load.waiting * self._waiting[first]
        at_first = at_first - inputs - self._before[first]
        at_end = (whole - 1) * self.kept[end] + load.waiting * self._waiting[end] + self._after[end]
        if self.is_plain:  # which spares the search of a deep model its largest tables
            return at_end + self.kept[end] - at_first
        at_first = at_first + load.waiting * (first == 0) * self._lent[end]
        if splits:
            early = self._early.within(first, end) + self._waiting[end]
            late = self._late.within(first, end) + self.kept[first] - self._waiting[first]
            forward = self._whole.within(first, end)  # neither half covers the forward pass
            return at_end + np.maximum(np.maximum(early, late), forward) - at_first
        return at_end + self._whole.within(first, end) - at_first

    def bound(self, first: Any, end: Any, in_flight: int, recomputes: bool, splits: bool) -> Any:
        """An upper bound on the peak, under any load of that many micro-batches in flight."""
        most = self.peak(first, end, Load(in_flight), recomputes, splits)
        if splits and not self.is_plain:
            return np.maximum(most, self.peak(first, end, Load(1, in_flight - 1), False, True))
        return most
