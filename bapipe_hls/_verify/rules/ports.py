"""The top function's interface, and the width of words."""

from collections.abc import Iterator

from bapipe_hls._verify.rules.tree import Function, Node, Sort, Type, Variable, Violation

_RULE = "interface"
_WIDEST_WORD = 4096
_AXI_WIDTHS = (8, 16, 32, 64, 128, 256, 512, 1024)


def bundles_of(top: Function) -> dict[Variable, str]:
    """The m_axi bundle of each pointer."""
    return {
        port: str(pragma.options["bundle"])
        for pragma in _interfaces(top, "m_axi")
        if (port := _port(pragma))
    }


def check_ports(top: Function) -> Iterator[Violation]:
    pragmas = top.body.pragmas("interface")
    for pragma in pragmas:
        if pragma.operand("port") and _port(pragma) not in top.parameters:
            yield pragma.breaks(_RULE, f"the port is not an argument of {top.name}")
    for parameter in top.parameters:
        modes = sorted(str(p.options["mode"]) for p in pragmas if _port(p) is parameter)
        if modes != (wanted := _modes_for(parameter.type)):
            text = f"{parameter.name} needs {' and '.join(wanted)}"
            yield top.body.breaks(_RULE, f"{text}, and has {' and '.join(modes) or 'no pragma'}")
    control = _interfaces(top, "s_axilite")
    if not any(pragma.options["port"] == "return" for pragma in control):
        yield top.body.breaks(_RULE, "return needs s_axilite")
    for pragma in control:
        if pragma.options["bundle"] != control[0].options["bundle"]:
            yield pragma.breaks(_RULE, "a kernel has only one s_axilite bundle")
    yield from _check_memory_ports(top)


def _check_memory_ports(top: Function) -> Iterator[Violation]:
    first: dict[object, dict[str, object]] = {}
    for pragma in _interfaces(top, "m_axi"):
        bundle, port = pragma.options["bundle"], _port(pragma)
        settings: dict[str, object] = {
            option: value.uncast().value if isinstance(value, Node) else value
            for option, value in pragma.options.items()
            if option not in ("port", "depth")
        }
        if first.setdefault(bundle, settings) != settings:
            text = f"the ports of {bundle} differ in their options, so Vitis uses its defaults"
            yield pragma.breaks(_RULE, text)
        if port and (bits := port.type.layers()[-1].bits) not in _AXI_WIDTHS:
            text = f"{port.name} is {bits} bits wide, and AXI takes a power of two up to 1024"
            yield pragma.breaks(_RULE, text)


def check_words(function: Function) -> Iterator[Violation]:
    """Streams aggregate their words by themselves."""
    words = [(function.body, p.type) for p in function.parameters if p.type.has(Sort.STREAM)]
    for node in function.nodes:
        if node.is_pragma("aggregate") and (subject := node.operand("variable")):
            words.append((node, subject.type))
        elif node.children and node.variable and node.variable.type.has(Sort.STREAM):
            words.append((node, node.variable.type))
    for node, found in words:
        if (bits := found.layers()[-1].bits) > _WIDEST_WORD:
            yield node.breaks(
                "word width", f"a word has {bits} bits, and {_WIDEST_WORD} is the most"
            )


def _interfaces(top: Function, mode: str) -> list[Node]:
    return [pragma for pragma in top.body.pragmas("interface") if pragma.options["mode"] == mode]


def _port(pragma: Node) -> Variable | None:
    operand = pragma.operand("port")
    return operand.variable if operand else None


def _modes_for(found: Type) -> list[str]:
    if found.has(Sort.STREAM):
        return ["axis"]
    return ["m_axi", "s_axilite"] if found.is_indirect else ["s_axilite"]
