"""A program as text, for `--dump plan` and `--dump candidates`."""

from collections.abc import Iterator

from nnmcu.kernels.kernel import Kernel
from nnmcu.ops.describe import describe_type
from nnmcu.plan.program import KernelCall, Loop, LoopEnd, Program, View
from nnmcu.text import printable

_ROUGH = "Cycles are the planner's rough figures, not the emulator's estimate."


def describe_plan(program: Program) -> str:
    """Each call with its layer's number, its kernel, and where its tensors lie."""
    lines = [
        f"arena {program.arena_bytes:,} B, state {program.state_bytes:,} B,"
        f" {program.cycles:,.0f} cycles. {_ROUGH}",
        *(f"input {_where(program, view)}" for view in program.inputs),
    ]
    numbers, indent = program.layer_numbers(), ""
    for step in program.steps:
        if isinstance(step, Loop):
            lines.append(f"{indent}loop {step.count} times{', backwards' if step.reverse else ''}")
            indent += "    "
        elif isinstance(step, LoopEnd):
            indent = indent[:-4]
        elif isinstance(step, KernelCall):
            lines += [indent + line for line in _call(program, step, numbers[step.layer])]
    lines += [f"output {_where(program, view)}" for view in program.outputs]
    return "\n".join(lines)


def describe_candidates(program: Program) -> str:
    """For each call with a choice, the kernels that no other beats in both cycles and RAM."""
    lines, numbers, shown = [f"* marks the chosen kernel. {_ROUGH}"], program.layer_numbers(), set()
    for call in program.calls:
        if len(call.candidates) == 1 or (call.layer, call.kernel) in shown:
            continue
        shown.add((call.layer, call.kernel))
        count = len(call.candidates)
        lines.append(f"{numbers[call.layer]} {printable(call.name)}: {count} candidates")
        for kernel in _worth_showing(call):
            mark = "*" if kernel is call.kernel else " "
            lines.append(
                f"  {mark} {_cycles(kernel, call):>12,.0f} cycles {_ram_bytes(kernel):>8,} B RAM"
                f" {kernel.code_bytes:>6,} B code  {kernel.title}"
            )
    return "\n".join(lines)


def _call(program: Program, call: KernelCall, number: int) -> Iterator[str]:
    kernel = call.kernel
    yield f"{number} {printable(call.name)}: {kernel.title}; {kernel.cycles:,.0f} cycles"
    reads, writes = (
        ", ".join(_where(program, view) for view in side) for side in (call.reads, call.writes)
    )
    text = f"    {reads or 'flash'} -> {writes}"
    for label, view in (("scratch", call.scratch), ("prepared", call.prepared)):
        if view:
            text += f"; {label} {view.nbytes:,} B at arena+{program.address(view)}"
    yield text


def _where(program: Program, view: View) -> str:
    text = f"{describe_type(view.tensor.dtype, view.tensor.shape)} at {view.buffer.memory}"
    if view.buffer.memory != "flash":
        text += f"+{program.address(view)}"
    return text + "".join(f"+{stride}*pass" for _, stride in view.loop_strides)


def _cycles(kernel: Kernel, call: KernelCall) -> float:
    return kernel.cycles * call.repeats + (kernel.setup.kernel.cycles if kernel.setup else 0)


def _ram_bytes(kernel: Kernel) -> int:
    return kernel.scratch_bytes + (kernel.setup.nbytes if kernel.setup else 0)


def _worth_showing(call: KernelCall) -> Iterator[Kernel]:
    """Fastest first: the chosen one, the best of each title, and each that needs less RAM."""
    titles: set[str] = set()
    least_bytes = float("inf")
    for kernel in sorted(call.candidates, key=lambda each: _cycles(each, call)):
        if kernel is call.kernel or kernel.title not in titles or _ram_bytes(kernel) < least_bytes:
            yield kernel
        titles.add(kernel.title)
        least_bytes = min(least_bytes, _ram_bytes(kernel))
