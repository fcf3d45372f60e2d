"""Reads the reports of Vitis HLS and v++."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from bapipe_hls._errors import RunError
from bapipe_hls._resources import Resources

_RESOURCES = ("DSP", "LUT", "BRAM_18K", "URAM")  # in the order of `Resources`


@dataclass(frozen=True)
class Loop:
    name: str
    target_ii: int | None  # None if it is not pipelined, and always in XML, which does not say
    achieved_ii: int | None  # None if it is not pipelined
    depth: int | None  # of an iteration


@dataclass(frozen=True)
class Module:
    """A synthesised function. Its resources include its callees', but its loops do not."""

    resources: Resources
    period_ns: float  # of its slowest path
    latency: int | None  # at most, in cycles; None if that depends on the arguments
    loops: list[Loop]


@contextmanager
def _reading(path: Path) -> Iterator[str]:
    try:
        yield path.read_text("utf-8", errors="replace")
    except (OSError, ValueError, LookupError, ElementTree.ParseError) as error:
        raise RunError(
            f"Cannot read the report {path} ({error!r}). bapipe-hls knows those of Vitis 2022.2 "
            "to 2025.2."
        ) from None


def read_module(path: Path) -> Module:
    """`path` is a `<function>_csynth.rpt`, or its `.xml`."""
    with _reading(path) as text:
        return _from_xml(text) if path.suffix == ".xml" else _from_text(text)


def read_cosim(path: Path) -> tuple[bool, int | None]:
    """Whether co-simulation passed, and the cycles of all its calls together."""
    with _reading(path) as text:
        ran = [row for row in _rows(text) if row[0] in ("Verilog", "VHDL") and row[1] != "NA"]
        return ran[0][1] == "Pass", _count(ran[0][8])


def read_routed(path: Path) -> dict[str, Resources]:
    """From `kernel_util_routed.rpt`: each kernel's resources, over all its compute units."""
    with _reading(path) as text:
        heading, *rows = _table(text, "System Utilization")
        found: dict[str, Resources] = {}
        for row in rows:  # a kernel comes before its units, one of which may have its name
            used = {k: float(x.split()[0]) for k, x in zip(heading[1:], row[1:], strict=True)}
            dsp, lut, uram = int(used["DSP"]), int(used["LUT"]), int(used.get("URAM", 0))
            found.setdefault(row[0], Resources(dsp, lut, int(2 * used["BRAM"]), uram))
        return found


def _count(text: str | None) -> int | None:
    """Reports have "-", "?" or "undef" for no figure, and "3 ~ 9" for a range."""
    last = (text or "").rpartition("~")[2].strip()
    return int(last) if last.isdecimal() else None


def _rows(text: str) -> list[list[str]]:
    lines = (line.strip() for line in text.splitlines())
    return [[cell.strip() for cell in x[1:-1].split("|")] for x in lines if x.startswith("|")]


def _table(text: str, heading: str) -> list[list[str]]:
    """The rows of the first table after `heading`, or none if the report says N/A there."""
    start = text.index(heading)
    table = re.search(r"^ *(N/A|(\+-.*\n)( *[+|].*\n?)+)", text[start:], re.M)
    return _rows(table[0]) if table else []


def _from_text(text: str) -> Module:
    heading, *rows = _table(text, "== Utilization Estimates")
    names = (name.replace("DSP48E", "DSP") for name in heading)
    total = {"URAM": "0"} | dict(zip(names, {row[0]: row for row in rows}["Total"], strict=True))
    return Module(
        Resources(*(int(total[name]) for name in _RESOURCES)),
        float(_table(text, "+ Timing:")[1][2].removesuffix("ns")),
        _count(_table(text, "+ Latency:")[2][1]),
        [
            Loop(name.lstrip("-+ "), _count(target), _count(achieved), _count(depth))
            for name, _, _, depth, achieved, target, *_ in _table(text, "* Loop:")[2:]
        ],
    )


def _from_xml(text: str) -> Module:
    root = ElementTree.fromstring(text)
    area = {"URAM": "0"} | {x.tag: x.text or "" for x in root.findall("AreaEstimates/Resources/*")}
    timing = "PerformanceEstimates/SummaryOf"
    return Module(
        Resources(*(int(area[name]) for name in _RESOURCES)),
        float(root.findtext(f"{timing}TimingAnalysis/EstimatedClockPeriod", "")),
        _count(root.findtext(f"{timing}OverallLatency/Worst-caseLatency")),
        [
            Loop(
                loop.tag,
                None,
                _count(loop.findtext("PipelineII")),
                _count(loop.findtext("PipelineDepth") or loop.findtext("IterationLatency")),
            )
            for loop in root.findall(f"{timing}LoopLatency//*[TripCount]")
        ],
    )
