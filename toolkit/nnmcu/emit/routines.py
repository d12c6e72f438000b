"""What the C file needs to know of a routine."""

from dataclasses import dataclass

from nnmcu.isa.encode import Routine as Encoded


@dataclass(frozen=True)
class Routine:
    """A routine with its declaration."""

    lines: tuple[str, ...]
    language: str
    parameters: tuple[str, ...]
    without_fpu: "Routine | None"
    name: str = "routine"
    description: str = "An inner loop."
    stack_bytes: int = 192


def described(routine: Encoded) -> Routine:
    if hasattr(routine, "signature"):
        return routine  # type: ignore[return-value]
    parameters = *(f"const void *p{n}" for n in range(routine.pointers)), "int count"
    fallback = described(routine.without_fpu) if routine.without_fpu else None
    return Routine(routine.lines, routine.language, parameters, fallback)
