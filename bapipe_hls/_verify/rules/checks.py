"""Runs every rule on a kernel, and prices its operators in DSPs."""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import NamedTuple

from bapipe_hls._codegen.build_file import receiver_kernel
from bapipe_hls._codegen.sources import KernelSources
from bapipe_hls._errors import InputError
from bapipe_hls._fpga.units import parts
from bapipe_hls._ir.primitive import Op
from bapipe_hls._verify.rules.dataflow import check_dataflow
from bapipe_hls._verify.rules.elaboration import elaborate
from bapipe_hls._verify.rules.source_rules import (
    check_language,
    check_ports,
    check_pragmas,
    check_recurrences,
    check_recursion,
    check_words,
)
from bapipe_hls._verify.rules.tree import Function, Violation, functions_under

_PRICES = {
    "fadd": parts.FLOAT_ADD,
    "fsub": parts.FLOAT_ADD,
    "fmul": parts.FLOAT_MULTIPLY,
    "fexp": parts.FLOAT_EXP,
    "flog": parts.NARROW[Op.LOG],
    "fdiv": parts.NARROW[Op.DIVIDE],
    "fsqrt": parts.NARROW[Op.SQRT],
    "mac": parts.INTEGER_MAC,
    "mul": parts.INTEGER_MULTIPLY,
}


class Findings(NamedTuple):
    violations: list[str]
    dsp: int | None  # None if the kernel cannot be built at all


def require_libclang() -> None:
    if not find_spec("clang"):
        raise InputError("Verifying needs libclang. Install it with `pip install libclang`.")


def examine(files: Mapping[str, bytes], source: str, top: str) -> Findings:
    """`source` is the file that defines the kernel's function, `top`."""
    # Imported here, so that nothing else in bapipe-hls loads or needs libclang.
    from bapipe_hls._verify.rules.parser import parse

    kernel, found = parse(files, source, top)
    dsp = None
    if kernel is not None:
        found += _as_written(kernel)
        if recursion := list(check_recursion(kernel)):
            found += recursion
        else:
            hardware, faults = elaborate(kernel)
            found += [*check_dataflow(kernel), *faults]
            dsp = sum(count * _PRICES[name].dsp for name, count in hardware.operators.items())
    return Findings(list(map(str, sorted(set(found)))), dsp)


def _as_written(kernel: Function) -> Iterator[Violation]:
    for function in functions_under(kernel):
        if not function.from_library:
            yield from check_language(function)
            yield from check_pragmas(function, is_top=function is kernel)
            yield from check_words(function)
            yield from check_recurrences(function)
    yield from check_ports(kernel)


def check_sources(kernel: KernelSources, receivers: int, estimated_dsp: int) -> Findings:
    """Examines a stage's kernel and its receivers, and holds their DSPs to the estimate."""
    tops = {kernel.name: 1} | ({receiver_kernel(kernel.name): receivers} if receivers else {})
    found = {top: examine(kernel.files, f"{kernel.name}/{top}.cpp", top) for top in tops}
    violations = list(dict.fromkeys(text for x in found.values() for text in x.violations))
    counts = [tops[top] * x.dsp for top, x in found.items() if x.dsp is not None]
    if len(counts) < len(tops):
        return Findings(violations, None)
    if (dsp := sum(counts)) != estimated_dsp:
        violations.append(f"DSP count: the C++ has {dsp:,}, and the estimate is {estimated_dsp:,}")
    return Findings(violations, dsp)
