"""Reads the `graph.txt` of PipeDream's profiler."""

import heapq
import math
import re
from collections.abc import Iterable, Mapping

from bapipe_hls._errors import InputError
from bapipe_hls._planner.gpu_model.profile import Node, Profile, Seconds, from_whole_backward

_MOST_CHARACTERS, _MOST_LINES = 2**24, 100_000  # ResNet-50's has 369 lines
_FIELDS = ("forward_compute_time", "backward_compute_time", "activation_size", "parameter_size")
_CHANNELS = re.compile(r"(?:Conv\dd\(\d+, |Linear\(in_features=\d+, out_features=)(\d{1,9})\b")


def read_pipedream(text: str, devices: Iterable[str], samples: int) -> Profile:
    """The file's figures are taken to stand for one micro-batch, on any device."""
    if len(text) > _MOST_CHARACTERS or len(lines := text.splitlines()) > _MOST_LINES:
        raise InputError(
            f"A profile can have at most {_MOST_LINES:,} lines and {_MOST_CHARACTERS:,} characters."
        )
    described: dict[str, tuple[str, list[float]]] = {}
    edges = []
    for number, line in enumerate(lines, start=1):
        fields = [field.strip() for field in line.split(" -- ")]
        if len(fields) == 2:
            edges.append((number, fields[0], fields[1]))
        elif line.strip():
            if len(fields) < 3 or fields[0] in described:
                raise InputError(f"Line {number} is neither a new node nor an edge.")
            described[fields[0]] = (fields[1], _figures(line, number))
    sources: dict[str, list[str]] = {name: [] for name in described}
    for number, source, reader in edges:
        if not {source, reader} <= described.keys():
            raise InputError(f"The edge in line {number} names a node that no line describes.")
        sources[reader].append(source)
    inputs = {name for name, (what, _) in described.items() if what.startswith("Input")}
    nodes = []
    for name in _sorted(sources, inputs):
        what, (forward, backward, output, parameters) = described[name]
        seconds = (
            Seconds()
            if name in inputs
            else from_whole_backward(forward / 1e3, backward / 1e3, parameters > 0)
        )
        # A grouped convolution's channels do not all read the same input.
        channels = None if "groups=" in what else _CHANNELS.match(what)
        nodes.append(
            Node(
                name,
                tuple(sources[name]),
                dict.fromkeys(devices, seconds),
                output,
                kept_bytes=0 if name in inputs else output,
                trained_bytes=parameters,
                has_gradient=name not in inputs,
                channels=max(int(channels[1]), 1) if channels else 1,
            )
        )
    if not any(sum(own[:2]) for name, (_, own) in described.items() if name not in inputs):
        raise InputError("None of its layers takes any time, so there is nothing to plan.")
    return Profile("PipeDream's profile", samples, {}, tuple(nodes))


def _figures(line: str, number: int) -> list[float]:
    """A size may be a list, for a node with several outputs."""
    figures = []
    for name in _FIELDS:
        match = re.search(rf"\b{name}=\[?([^,\]\s]+(?:\s[-\d][^,\]\s]*)*)", line)
        try:
            figures.append(sum(map(float, match[1].split(";"))) if match else math.nan)
        except ValueError:
            figures.append(math.nan)
        if not 0 <= figures[-1] < 1e30:
            raise InputError(f"Line {number} needs a {name} of zero or more.")
    return figures


def _sorted(sources: Mapping[str, list[str]], inputs: set[str]) -> list[str]:
    """Inputs first, and then by the nodes' numbers, which follow the order in which they ran."""
    readers: dict[str, list[str]] = {name: [] for name in sources}
    for name, own in sources.items():
        for source in own:
            readers[source].append(name)
    waiting, order = {name: len(own) for name, own in sources.items()}, []

    def entry(name: str) -> tuple[bool, int, str]:
        return name not in inputs, len(name), name

    ready = sorted(entry(name) for name, count in waiting.items() if not count)
    while ready:
        order.append(heapq.heappop(ready)[-1])
        for reader in readers[order[-1]]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, entry(reader))
    if len(order) < len(sources):
        raise InputError(f"The graph is cyclic: see {next(x for x in waiting if waiting[x])!r}.")
    return order
