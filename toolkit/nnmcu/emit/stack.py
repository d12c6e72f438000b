"""A bound on the stack.

The frames of the assembly routines are known. Those of C functions are the compiler's business, so
each is given the same generous limit, and the C file asks GCC to warn of any frame that is larger.
The bound is the deepest chain of calls, with that limit for each C function in it.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nnmcu.ctext import CText
from nnmcu.emit.definitions import Definitions
from nnmcu.kernels.kernel import aligned

# A frame holds the saved registers, the arguments of calls, and some values of the compiler's own.
_FIXED_FRAME_BYTES = 128
_BYTES_PER_VARIABLE = 4
_ARGUMENT_REGISTERS = 4
_MOST_LIVE_VARIABLES = 40  # a function with more is unrolled, and needs each only for a moment
# What newlib and libgcc take, with a margin. Any function may call libgcc, to divide for example.
_LIBGCC_BYTES, _LIBM_BYTES, _SINE_BYTES = 96, 256, 704
_SINE = re.compile(r"\b(sin|cos|tan)f\(")  # reducing a large angle takes arrays on the stack
_LIBM = re.compile(r"(?<![\w.])(?!if\(|sizeof\(|fabsf\()[a-z][a-z0-9]*f\(")
_VARIABLE = re.compile(r"[ *,]\w+ = ")
_HELPER = re.compile(r"^(NN_SHARED|NN_INLINE|static)\b([^(]*?)\b(nn_\w+)\(", re.MULTILINE)


@dataclass(frozen=True)
class StackBound:
    """The most stack that any function of a library takes, with those that it calls."""

    total_bytes: int
    frame_bytes: int  # the limit for each C function, on which the total rests

    def check(self) -> Iterator[str]:
        """Lines for the top of the C file."""
        yield "/* The header's bound on the stack holds unless GCC warns of a larger frame. */"
        yield "#if defined(__thumb__) && defined(__OPTIMIZE__) && !defined(__clang__)"
        yield f'#pragma GCC diagnostic warning "-Wstack-usage={self.frame_bytes}"'
        yield "#endif"


def stack_bound(definitions: Definitions, entries: Mapping[str, CText], support: str) -> StackBound:
    """`entries` are the public functions by signature, and `support` is the text of the helpers."""
    bodies = {function.symbol: "\n".join(function.lines) for function in definitions.functions}
    bodies |= {signature: "\n".join(body.lines) for signature, body in entries.items()}
    assembly = {}
    for symbol, routine in definitions.routines.items():
        if routine.language == "assembly":
            assembly[symbol] = routine.stack_bytes
        if in_c := routine if routine.language == "C" else routine.without_fpu:
            bodies[symbol] = "\n".join(in_c.lines)
    helpers, inlined = _helpers(support)
    bodies |= helpers
    callees = {
        name: set(re.findall(r"\b(\w+)\(", text)) & {*bodies, *assembly} - {name}
        for name, text in bodies.items()
    }
    reached, waiting = set(entries), list(entries)
    while waiting:
        new = callees.get(waiting.pop(), set()) - reached
        reached |= new
        waiting += new
    variables = max(len(_VARIABLE.findall(bodies[name])) for name in reached & set(bodies))
    # A caller passes the later parameters on its stack, and a sweep lists them all on its own.
    parameters = [len(function.parameters) for function in definitions.functions]
    parameters += [signature.count(",") + 1 for signature in entries]
    passed = max(max(parameters) - _ARGUMENT_REGISTERS, 0)
    words = min(variables, _MOST_LIVE_VARIABLES) + passed + max(parameters)
    stated = [each.stack_bytes for each in definitions.routines.values() if each.language == "C"]
    frame_bytes = aligned(max([_FIXED_FRAME_BYTES + _BYTES_PER_VARIABLE * words, *stated]))

    @functools.cache
    def deepest(name: str) -> int:
        if name not in bodies:
            return assembly[name]
        below = max([_library_bytes(bodies[name]), *map(deepest, callees[name])])
        return max(assembly.get(name, 0), below if name in inlined else frame_bytes + below)

    return StackBound(aligned(max(map(deepest, entries))), frame_bytes)


def _helpers(support: str) -> tuple[dict[str, str], set[str]]:
    """Each helper's text, which runs up to the next one's, and the helpers that have no frame."""
    _, *pieces = _HELPER.split(re.sub(r"/\*.*?\*/", "", support, flags=re.DOTALL))
    texts, inlined = {}, set()
    for start in range(0, len(pieces), 4):
        kind, rest, name, text = pieces[start : start + 4]
        texts[name] = text
        if kind == "NN_INLINE" and "NN_SHARED" not in rest:
            inlined.add(name)
    return texts, inlined


def _library_bytes(text: str) -> int:
    if _SINE.search(text):
        return _SINE_BYTES
    return _LIBM_BYTES if _LIBM.search(text) else _LIBGCC_BYTES
