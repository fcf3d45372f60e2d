"""Reads back the timeline that `bapipe train --trace` measured."""

from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt

from bapipe_hls._cluster.tables import checked
from bapipe_hls._errors import InputError, about
from bapipe_hls._files import read_versioned_json
from bapipe_hls._planner.execution import ExecutionPlan
from bapipe_hls._report.timeline import KINDS
from bapipe_hls._schedules.actions import COMPUTE, Kind
from bapipe_hls._schedules.simulator import HOST, Event
from bapipe_hls._schedules.trace import FORMAT_VERSION

_SUMMING = ("store_gradients", "load_gradients")  # a kernel's part in an all-reduce
_MAX_VALUES = 2**22  # An event has about ten.
_Microseconds = Annotated[float, Field(gt=-1e15, lt=1e15)]


class Measured(NamedTuple):
    backend: str
    events: list[Event]  # from the start of the first

    @property
    def micro_batches(self) -> int:
        return len({x.micro_batch for x in self.events if x.name in COMPUTE})


class _Place(BaseModel):
    stage: NonNegativeInt
    sender: Annotated[int, Field(ge=HOST)] | None
    micro_batch: NonNegativeInt | None


class _Span(BaseModel):
    cat: str
    ts: _Microseconds
    dur: _Microseconds
    args: _Place


class _Trace(BaseModel):
    events: list[dict[str, object]] = Field(alias="traceEvents")


def read_measured(path: Path, execution: ExecutionPlan) -> Measured:
    data = read_versioned_json(
        path, "trace", FORMAT_VERSION, within="otherData", values=_MAX_VALUES
    )
    with about(path):
        if data["otherData"].get("source") != "measured":
            raise InputError(
                "Its times are not measured. Give a trace from `bapipe train --trace`."
            )
        spans = [checked(_Span, x) for x in checked(_Trace, data).events if x.get("ph") == "X"]
        origin = min((x.ts for x in spans), default=0.0)
        events = [_event(x, origin) for x in spans if x.cat in (*KINDS, *_SUMMING)]
        _check_suits(events, execution)
    return Measured(str(data["otherData"].get("backend")), events)


def _event(span: _Span, origin: float) -> Event:
    start, place = (span.ts - origin) / 1e6, span.args
    end = start + max(span.dur, 0) / 1e6
    name = Kind.ALL_REDUCE.value if span.cat in _SUMMING else span.cat
    return Event(name, place.micro_batch, place.stage, place.sender, start, end)


def _check_suits(events: list[Event], execution: ExecutionPlan) -> None:
    """A short batch has fewer micro-batches than the plan, and may leave a replica idle."""
    found, planned = (
        {(x.stage, x.name) for x in own if x.name in COMPUTE} for own in (events, execution.events)
    )
    count = 1 + max((x.micro_batch or 0 for x in events), default=0)
    stages = 1 + max((max(x.stage, x.sender or 0) for x in events), default=-1)
    alike = found <= planned and {x for _, x in found} == {x for _, x in planned}
    if not alike or stages != len(execution.stages) or count > execution.micro_batches:
        raise InputError(
            f"Its passes, of {count:,} micro-batch(es) on {stages:,} stage(s), are not this "
            "plan's. Make it again with `bapipe train PLAN --trace FILE`."
        )
    if not any(x.end > 0 for x in events):
        raise InputError("Its step takes no time. Make it again with `bapipe train --trace`.")
