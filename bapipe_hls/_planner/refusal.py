"""The arrangement that needs the least memory, why even that does not fit, and what would."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from bapipe_hls._cluster.units import format_size
from bapipe_hls._errors import InputError
from bapipe_hls._fpga.passes.bands import BandError
from bapipe_hls._planner.arrangement import Arrangement
from bapipe_hls._planner.design import Design
from bapipe_hls._planner.explorer import holds_weights, splits_for_memory
from bapipe_hls._planner.partition import partition
from bapipe_hls._planner.profiled import ProfiledDesign
from bapipe_hls._planner.request import Request, most_stages
from bapipe_hls._planner.search import QUICK, fastest
from bapipe_hls._planner.setting import Setting, deal
from bapipe_hls._planner.workload import Subject, Workload
from bapipe_hls._recipe.recipe import BATCHNORM_SAMPLES, Recipe
from bapipe_hls._recipe.registry import OPTIMIZERS
from bapipe_hls._schedules.registry import SCHEDULES

_GROWTHS = (2, 3, 4, 8)
_MOST_SITES = 64


def last_resort(
    name: str,
    request: Request,
    workload: Workload | None,
    subject: Callable[[Recipe], Subject],
    smaller_steps: Iterable[str] = (),
) -> Arrangement:
    """Refuses the model, unless the most frugal arrangement of `workload` fits after all.

    Each of `smaller_steps` costs searches, so they are taken only where they could help.
    """
    rule = (
        f"BatchNorm needs at least {BATCHNORM_SAMPLES} samples in a micro-batch, or else the whole "
        f"batch, so the smallest has {request.sizes[-1]:,}."
    )
    if workload is None:
        raise InputError(
            f"No device of {request.cluster} has the DSPs and LUTs for the smallest engine."
        )
    frugal = _most_frugal(request, workload)
    if frugal is None and request.settings([workload]):
        raise InputError(
            f"Some device of {request.cluster} lacks the DSPs and LUTs for the smallest engine."
        )
    if frugal is None:
        count = most_stages(workload, request.replicates)
        what = "micro-batch(es)" if request.replicates else "layer(s)"
        why = f" {rule}" * (request.replicates and request.sized_for_batchnorm)
        raise InputError(
            f"{name} has {count} {what}, too few for {request.stages} stages.{why} Ask for fewer."
        )
    if frugal.fits:
        return frugal
    could_shrink = request.sizes[-1] > 1 or _overfills_dram(frugal)
    could_help = could_shrink and any(map(holds_weights, request.settings([workload])))
    remedies = " or ".join(
        [*_remedies(frugal, request, subject), *(smaller_steps if could_help else ())]
    )
    lines = [
        f"{name} does not fit in {request.cluster}. At its most frugal cut:",
        *_shortages(frugal),
        *[rule] * request.sized_for_batchnorm,
        f"It would fit {remedies}." if remedies else "Use larger devices, or a smaller model.",
    ]
    if not (request.sized_for_batchnorm or _overfills_dram(frugal)):
        lines.append("More micro-batches shrink the activations, and --freeze shrinks the rest.")
    if request.cluster.has_fpgas and not (request.spill_weights or _overfills_dram(frugal)):
        lines.append("With --spill-weights, weights may stay in DRAM.")
    raise InputError("\n".join(lines))


def _overfills_dram(plan: Arrangement) -> bool:
    return isinstance(plan, Design) and any(map(plan.board_excesses, range(len(plan.stages))))


def _most_frugal(request: Request, workload: Workload) -> Arrangement | None:
    """Cut so that the fullest stage is least full."""
    settings = request.settings([workload])
    longest = max((len(x.sites) for x in settings), default=0)
    attempts = filter(None, (_attempt(x) for x in settings if len(x.sites) in (1, longest)))
    return min(attempts, key=lambda attempt: attempt[0], default=(0, None))[1]


def _attempt(setting: Setting) -> tuple[float, Arrangement] | None:
    workload, sites, last = setting.workload, setting.sites, len(setting.workload.places) - 1
    if SCHEDULES[setting.schedule].replicates:
        each = list(zip(sites, setting.holdings, strict=True))
        strain = max(float(workload.strain(*x)[0, last]) for x in each)
        shares = deal([1.0] * len(sites), workload.micro_batches)
        stages = [
            replace(workload.frugal_stage(*x, 0, last), share=share)
            for x, share in zip(each, shares, strict=True)
            if strain < float("inf")
        ]
    else:
        strain, cuts = partition(list(map(workload.strain, sites, setting.holdings))) or (0, ())
        stages = list(map(workload.frugal_stage, sites, setting.holdings, cuts, cuts[1:]))
    if not stages:
        return None
    return strain, workload.arrange(setting.chain.cluster, setting.schedule, stages)


def _shortages(plan: Arrangement) -> list[str]:
    """A line for each stage that does not fit."""
    return [
        f"  {plan.describe_stage(index)} needs {' and '.join(excesses)}: {plan.memory_use(index)}."
        for index in range(len(plan.stages))
        if (excesses := plan.excesses(index))
    ]


def _remedies(
    frugal: Arrangement, request: Request, subject_for: Callable[[Recipe], Subject]
) -> Iterator[str]:
    """Changes that have been tried, each by itself, and fit."""

    def fits(changed: Request, tried: Subject, whole: Workload) -> bool:
        counts = [changed.stages or min(len(changed.cluster.sites), len(whole.places) - 1)]
        if fastest(changed.settings([whole], counts), QUICK):
            return True
        splits = splits_for_memory(tried, changed, whole)
        try:
            parted = [tried.split(splits).like(frugal)] if splits else []
        except BandError:
            return False
        return fastest(changed.settings(parted, changed.stage_counts[-1:]), QUICK) is not None

    subject = subject_for(frugal.recipe)
    workload = subject.like(frugal)
    free = replace(request, stages=None, schedule=None if request.replicates else request.schedule)
    if free != request and fits(free, subject, workload):
        yield "without " + (f"--schedule {request.schedule}" if request.replicates else "--stages")
    else:
        clusters = (request.cluster.repeated(times) for times in _GROWTHS)
        for cluster in (
            x for x in clusters if len(x.sites) <= _MOST_SITES and not x.short_of_ports
        ):
            if fits(replace(free, cluster=cluster), subject, workload):
                yield f"on {cluster}" + " without --stages" * bool(request.stages)
                break
    if OPTIMIZERS[frugal.recipe.optimizer].moments:
        with_sgd = subject_for(replace(frugal.recipe, optimizer="sgd"))
        if fits(request, with_sgd, with_sgd.like(frugal)):
            yield "with --optimizer sgd"
    if isinstance(frugal, ProfiledDesign):
        most = max(map(frugal.memory_bytes, range(len(frugal.stages))))
        yield f"on devices with {format_size(most * 1.005)} each"
