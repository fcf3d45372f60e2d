"""A pragma stands where it has an effect, and its operands suit it."""

from collections.abc import Iterator

from bapipe_hls._verify.rules.tree import LOOPS, Function, Kind, Node, Sort, Violation

_LOOP, _FUNCTION, _TOP = "a loop", "a function", "the top function"
_HOMES = {
    "dataflow": (_LOOP, _FUNCTION),
    "function_instantiate": (_FUNCTION,),
    "inline": (_FUNCTION,),
    "interface": (_TOP,),
    "loop_flatten": (_LOOP,),
    "loop_tripcount": (_LOOP,),
    "pipeline": (_LOOP, _FUNCTION),
    "unroll": (_LOOP,),
}
_NAMING = ("variable", "port")
_POSITIVE = ("ii", "factor", "distance", "limit", "depth")
_IN_DSPS = {
    **dict.fromkeys(("add", "sub", "mul"), ("dsp",)),
    **dict.fromkeys(("fadd", "fsub"), ("fulldsp", "primitivedsp")),
    "fmul": ("meddsp", "fulldsp", "maxdsp", "primitivedsp"),
}
_RESULTS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


def check_pragmas(function: Function, is_top: bool) -> Iterator[Violation]:
    homes = {node.children[-1]: {_LOOP} for node in function.nodes if node.kind in LOOPS}
    homes[function.body] = {_FUNCTION, _TOP} if is_top else {_FUNCTION}
    for parent in function.nodes:
        for pragma in parent.children:
            if pragma.kind is not Kind.PRAGMA:
                continue
            wanted = _HOMES.get(pragma.text)
            faults = [*_operand_faults(pragma), *_meaning_faults(pragma, function)]
            if parent.kind not in (Kind.BLOCK, Kind.CASE):
                faults.append("must stand inside braces")
            elif wanted and homes.get(parent, set()).isdisjoint(wanted):
                faults.append(f"belongs directly in the body of {' or '.join(wanted)}")
            yield from (pragma.breaks("pragma", f"{pragma.text} {fault}") for fault in faults)


def _operand_faults(pragma: Node) -> Iterator[str]:
    for option in pragma.options:
        operand = pragma.operand(option)
        if operand is None:
            continue
        if option in _NAMING:
            if operand.kind not in (Kind.VARIABLE, Kind.MEMBER):
                yield f"needs a variable for {option}"
        elif not isinstance(operand.value, int):
            yield f"needs an integer constant for {option}"
        elif option in _POSITIVE and operand.value < 1:
            yield f"needs a positive {option}, not {operand.value}"


def _meaning_faults(pragma: Node, function: Function) -> Iterator[str]:
    options, subject, dim = pragma.options, pragma.operand("variable"), pragma.operand("dim")
    if subject and pragma.text in ("array_partition", "array_reshape"):
        rank = sum(layer.sort in (Sort.ARRAY, Sort.POINTER) for layer in subject.type.layers())
        if not rank:
            yield "names what is not an array"
        elif dim and not 0 <= (dim.value or 0) <= rank:
            yield f"names dimension {dim.value} of an array that has {rank}"
        if (options.get("type", "complete") == "complete") == ("factor" in options):
            yield "takes a factor if, and only if, it is block or cyclic"
    if pragma.text == "dependence":
        if ("variable" in options) == ("class" in options):
            yield "needs either a variable or a class"
        if "distance" in options and options.get("dependent") != "true":
            yield "has a distance, which only counts with dependent=true"
    if pragma.text == "bind_op":
        yield from _binding_faults(pragma, function)


def _binding_faults(pragma: Node, function: Function) -> Iterator[str]:
    op, impl = str(pragma.options["op"]), pragma.options.get("impl", "fabric")
    if not bound_operations(pragma, function):
        yield f"names a variable that is never given the result of a {op}"
    if impl != "fabric" and op in _IN_DSPS and impl not in _IN_DSPS[op]:
        yield f"cannot build a {op} as {impl}"


def operator_of(node: Node) -> str:
    """The name that bind_op has for what this node computes, if any."""
    if node.function and node.function.from_library:
        return {"expf": "fexp", "logf": "flog", "sqrtf": "fsqrt"}.get(node.function.name, "")
    if node.kind not in (Kind.BINARY, Kind.ASSIGN) or not node.type.is_number:
        return ""
    name = next((name for name, sign in _RESULTS.items() if sign == node.text), "")
    floats = any(child.type.sort is Sort.FLOAT for child in node.children)
    return "f" * (floats and bool(name)) + name


def bound_operations(pragma: Node, function: Function) -> list[Node]:
    """A bind_op applies to the last operation before the value is stored in its variable."""
    subject, results = pragma.operand("variable"), []
    for node in function.nodes:
        stores = node.kind is Kind.ASSIGN or (node.kind is Kind.DECLARE and node.children)
        if subject and stores and _stored_in(node) == _stored_in(subject):
            results.append(node if node.text else node.children[-1].uncast())
    return [result for result in results if operator_of(result) == pragma.options["op"]]


def _stored_in(node: Node) -> object:
    if node.kind is Kind.MEMBER and _stored_in(node.children[0]) is None:
        return node.text
    if node.variable:
        return None if node.variable.name == "this" else node.variable
    return _stored_in(node.children[0]) if node.children else node
