"""Reads a stage's sources as synthesis would: the rules that they break, and their DSPs."""

from typing import NamedTuple

from bapipe_hls._codegen.build_file import receiver_kernel
from bapipe_hls._codegen.sources import KernelSources
from bapipe_hls._verify.rules.checks import examine


class SourceCheck(NamedTuple):
    violations: list[str]
    dsp: int | None  # None if the sources cannot be built at all


def check_sources(kernel: KernelSources, receivers: int, estimated_dsp: int) -> SourceCheck:
    tops = {kernel.name: 1} | ({receiver_kernel(kernel.name): receivers} if receivers else {})
    found = {top: examine(kernel.files, f"{kernel.name}/{top}.cpp", top) for top in tops}
    violations = list(dict.fromkeys(text for x in found.values() for text in x.violations))
    counts = [tops[top] * x.dsp for top, x in found.items() if x.dsp is not None]
    if len(counts) < len(tops):
        return SourceCheck(violations, None)
    if (dsp := sum(counts)) != estimated_dsp:
        violations.append(f"DSP count: the C++ has {dsp:,}, and the estimate is {estimated_dsp:,}")
    return SourceCheck(violations, dsp)
