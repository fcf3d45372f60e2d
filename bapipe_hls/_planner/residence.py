"""Keeps on chip as many of a paging stage's weights as there is room for."""

from bisect import bisect_left
from collections import Counter
from dataclasses import replace

from bapipe_hls._fpga.kernel import place
from bapipe_hls._planner.arrangement import Arrangement, Stage
from bapipe_hls._planner.design import Design


def settled(found: Arrangement) -> Arrangement:
    if not isinstance(found, Design) or not any(stage.paged for stage in found.stages):
        return found
    return replace(found, stages=tuple(_least_paged(found, i) for i in range(len(found.stages))))


def _least_paged(design: Design, index: int) -> Stage:
    stage, kernel = design.stages[index], design.kernels[index]
    pager, budget = kernel.program.layout.pager, stage.site.budget

    def should_fit(paged: int) -> bool:
        """With none paged there is no window. Otherwise it is taken to stay as large."""
        sizes = Counter(kernel.program.sizes)
        for name, packed in (("weights", True), ("state", False)):
            own = [x.size for x in pager.paged[paged:] if pager.is_packed(x) == packed]
            sizes[name] += sum(own) - max(own, default=0) * (packed and not paged)
        return not place(kernel.program, budget, kernel.beside, sizes).resources.excesses(budget)

    counts = range(len(pager.paged))
    for paged in counts[0 if should_fit(0) else bisect_left(counts, True, key=should_fit) :]:
        if not design.kernel_for(index, replace(stage, paged=paged)).resources.excesses(budget):
            return replace(stage, paged=paged)
    return replace(stage, paged=len(counts))
