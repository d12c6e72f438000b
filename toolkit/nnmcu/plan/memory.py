"""Where each buffer starts in the arena.

Two views whose lifetimes meet forbid a range of distances between their buffers. The range is
smaller when one is the last use of an input and the other an output that its kernel lets overlap,
and when one is a sequence that a loop uses up and the other a stack that it fills.
Buffers are placed one by one at the first start that nothing forbids. The order matters, and no
one order is best, so a few are tried, filling the arena from either end. If all leave wide gaps,
a short seeded search changes the best of them.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nnmcu.kernels.kernel import aligned
from nnmcu.plan.program import Buffer, KernelCall, Loop, Program, View

Span = tuple[int, int]
# For each buffer: another one, and open bounds on how far the first must not start after it.
Conflicts = dict[Buffer, list[tuple[Buffer, int, int]]]


_SEARCH_CONFLICTS = 60_000  # that a search may look at, over all the orders that it tries
_Plan = tuple[dict[Buffer, int], int]  # the start of each buffer, and the arena's size


def place_buffers(program: Program, enough_bytes: float = math.inf) -> _Plan:
    """If the usual orders all need more than `enough_bytes`, it searches for a better one."""
    lifetimes = program.lifetimes()
    conflicts = _conflicts(program, lifetimes)
    born: dict[Buffer, int] = {}
    length: dict[Buffer, int] = defaultdict(int)
    for view, (first, last) in lifetimes.items():
        born.setdefault(view.buffer, first)
        length[view.buffer] += last - first
    by_time = sorted(born, key=lambda buffer: born[buffer])
    values = [buffer for buffer in by_time if length[buffer]]
    scratch = [buffer for buffer in by_time if not length[buffer]]
    orders = [
        sorted(by_time, key=lambda buffer: -buffer.nbytes),
        values + scratch,
        values[::-1] + scratch,
    ]
    largest = max(range(len(values)), key=lambda n: values[n].nbytes)
    orders.append(values[largest:] + values[:largest][::-1] + scratch)
    orders.append(values[largest::-1] + values[largest + 1 :] + scratch)
    # An output that may overlap its input must lie next to it, so its scratch should come after it.
    beside = {c.writes[0].buffer: c.scratch.buffer for c in program.calls if c.scratch}
    by_size = (each for value in orders[0] if length[value] for each in (value, beside.get(value)))
    orders.append(list(dict.fromkeys([*filter(None, by_size), *scratch])))
    # A stack can follow behind a sequence only if nothing else has been placed at that end of it.
    paired = [
        view.buffer
        for loop, sequences in program.used_up_sequences(lifetimes).items()
        if sequences and loop.writes
        for view in sequences + loop.writes
    ]
    if paired:
        orders.append(list(dict.fromkeys(paired + orders[0])))
    tried = [(order, how) for order in orders for how in ("up", "down", "near")]
    plans = [_pack(order, conflicts, how) for order, how in tried]
    best = min(range(len(plans)), key=lambda n: plans[n][1])
    return _searched(plans[best], *tried[best], conflicts, enough_bytes)


def _searched(
    plan: _Plan, order: list[Buffer], how: str, conflicts: Conflicts, enough_bytes: float
) -> _Plan:
    """Moves one buffer at a time to another place in the order, and keeps what is no worse."""
    rng, work = random.Random(0), len(order) + sum(map(len, conflicts.values()))
    for _ in range(min(len(order) ** 2, _SEARCH_CONFLICTS // work)):
        if plan[1] <= enough_bytes:
            break
        changed = order.copy()
        moved = changed.pop(int(rng.random() * len(order)))
        changed.insert(int(rng.random() * len(order)), moved)
        if (other := _pack(changed, conflicts, how))[1] <= plan[1]:
            plan, order = other, changed
    return plan


def _conflicts(program: Program, lifetimes: dict[View, Span]) -> Conflicts:
    conflicts: Conflicts = defaultdict(list)
    live: list[View] = []
    used_up = program.used_up_sequences(lifetimes)
    for view in sorted(lifetimes, key=lambda each: lifetimes[each][0]):
        first = lifetimes[view][0]
        live = [each for each in live if lifetimes[each][1] >= first]
        step = program.steps[first] if first >= 0 else None
        for other in live:
            if other.buffer is view.buffer:
                continue
            ranges = [(-view.nbytes, other.nbytes)]
            if (
                isinstance(step, KernelCall)
                and view in step.writes
                and lifetimes[other][1] == first
            ):
                ranges = list(_narrowed(step, other, view))
            elif isinstance(step, Loop) and view in step.writes and other in used_up[step]:
                ranges = [_trailing(step, other, view)]
            for low, high in ranges:
                shift = other.offset - view.offset
                conflicts[view.buffer].append((other.buffer, low + shift, high + shift))
                conflicts[other.buffer].append((view.buffer, -high - shift, -low - shift))
        live.append(view)
    return conflicts


def _narrowed(call: KernelCall, source: View, output: View) -> Iterator[Span]:
    overlap = call.overlap(call.kernel, source)
    if overlap is None:
        yield -output.nbytes, source.nbytes
    elif overlap.exact:
        yield from ((-output.nbytes, 0), (0, source.nbytes))
    else:
        yield max(-overlap.lead_bytes, -output.nbytes), source.nbytes


def _trailing(loop: Loop, sequence: View, stack: View) -> Span:
    lead = loop.lead_bytes(stack, sequence)
    if loop.reverse:
        return -stack.nbytes, sequence.nbytes + lead - stack.nbytes
    return -lead, sequence.nbytes


def _pack(order: Sequence[Buffer], conflicts: Conflicts, how: str) -> _Plan:
    """The arena grows "up", "down", or to whichever end is "near"."""
    starts: dict[Buffer, int] = {}
    bottom = top = 0
    for buffer in order:
        size, unit = buffer.nbytes, buffer.alignment
        forbidden = [
            (starts[b] + low, starts[b] + high) for b, low, high in conflicts[buffer] if b in starts
        ]
        rising = bottom + -bottom % unit
        for low, high in sorted(forbidden):
            if low < rising < high:
                rising = aligned(high, unit)
        falling = (top - size) // unit * unit
        for low, high in sorted(forbidden, key=lambda span: -span[1]):
            if low < falling < high:
                falling = low // unit * unit
        goes_up = how == "up" or (how == "near" and rising + size - top <= max(bottom - falling, 0))
        starts[buffer] = start = rising if goes_up else falling
        bottom, top = min(bottom, start), max(top, start + size)
    bottom -= bottom % 8
    return {buffer: start - bottom for buffer, start in starts.items()}, aligned(top - bottom)
