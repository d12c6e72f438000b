"""Lines of C, with blocks and loops that indent themselves."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from nnmcu.ir.graph import DType

HAS_FPU = "defined(__ARM_FP) && (__ARM_FP & 4)"  # for the preprocessor


def c_type(dtype: DType) -> str:
    return {"float32": "float", "float16": "uint16_t"}.get(dtype.name, f"{dtype.name}_t")


def c_float(value: float) -> str:
    """The shortest literal that reads back as the same float32."""
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "-INFINITY" if value < 0 else "INFINITY"
    return f"{np.float32(value)!s}f"


def cast(value: str, dtype: DType) -> str:
    """An operand as this type. One that is cast to it already, or a float, needs nothing."""
    prefix = f"({c_type(dtype)})"
    if dtype.kind == "f" or value.startswith(prefix):
        return value
    return prefix + value.removeprefix("(int32_t)")


def plus(*terms: str | int) -> str:
    """A sum, with its numbers added up, and without zeros."""
    numbers = [term for term in terms if str(term).removeprefix("-").isdigit()]
    number, texts = sum(map(int, numbers)), [str(term) for term in terms if term not in numbers]
    text = " + ".join([*texts, str(number)] if number else texts)
    return text.replace("+ -", "- ") or "0"


def times(index: str, stride: int) -> str:
    """A variable or a parenthesised expression, times a constant."""
    if index.isdigit() or stride == 0:
        return str(int(index) * stride if stride else 0)
    return index if stride == 1 else f"{index} * {stride}"


def offset(indices: Sequence[str], strides: Sequence[int]) -> str:
    return plus(*(times(index, stride) for index, stride in zip(indices, strides, strict=True)))


class CText:
    """The lines of one function's body. Calling it adds lines at the current depth."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1

    def __call__(self, *lines: str) -> None:
        self.lines += ["    " * self._depth + line for line in lines]

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self("}")

    @contextmanager
    def loop(self, name: str, stop: int | str, start: int = 0, step: int = 1) -> Iterator[str]:
        """Yields the index. A single pass needs no loop, and its index is a number."""
        if isinstance(stop, int) and stop - start <= step:
            with self.block():
                yield str(start)
            return
        advance = f"{name}++" if step == 1 else f"{name} += {step}"
        with self.block(f"for (int {name} = {start}; {name} < {stop}; {advance})"):
            yield name

    @contextmanager
    def loops(
        self, prefix: str, counts: Sequence[int | str], unroll: bool = False
    ) -> Iterator[list[str]]:
        """Nested loops, of which the last may be unrolled. Those of one pass are left out."""
        with ExitStack() as stack:
            indices = ["0"] * len(counts)
            for n, count in enumerate(counts):
                if count != 1:
                    if unroll and n == len(counts) - 1:
                        self("NN_UNROLL")
                    indices[n] = stack.enter_context(self.loop(f"{prefix}{n}", count))
            yield indices
