"""Loops whose cycles follow from Arm's manuals and the board's flash."""

import pytest

from nnmcu.boards import load_board
from nnmcu.targets.emulator import Emulator
from nnmcu.targets.estimate import estimator
from nnmcu.toolchain import build
from support.libraries import library, samples

TURNS = 1000
TABLE = f"static const uint32_t table[{4 * TURNS}] = {{1}};"


def loop(body):
    """r0 points into RAM and r1 into flash; the loop's own cost is a SUBS and a taken branch."""
    code = f".syntax unified; mov r0, %1; mov r1, %2; .balign 8; 1: {body}; subs %0, #1; bne 1b"
    clobbers = '"r0", "r1", "r2", "r3", "cc", "memory"'
    operands = f'"+l"(turns) : "r"(y), "r"(table) : {clobbers}'
    return f'int turns = {TURNS}; __asm__ volatile("{code}" : {operands});'


def profile(board, layers):
    image = build(library(layers, definitions=TABLE), load_board(board))
    return Emulator(image).profile([samples(1)[0]])


def cycles_per_turn(board, bodies):
    layers = profile(board, {body: loop(body) for body in bodies}).layer_cycles
    return {body: round(cycles / TURNS) for body, cycles in zip(bodies, layers, strict=True)}


@pytest.mark.parametrize(
    ("board", "loop_cycles", "expected"),
    [
        (
            "mps2_an386",
            4,
            {
                "smlad r2, r2, r3, r2": 1,
                "ldr r2, [r0]; ldr r3, [r0, #4]; str r2, [r0]": 4,
                "str r0, [r0]; ldr r2, [r0]; ldr r3, [r2]": 5,
                "ldr r2, [r0]; ldr.w r3, [r0, #4]": 4,
                "ldm r0, {r2, r3}; ldrd r2, r3, [r0]": 6,
                "movs r2, #0; str r3, [r0, r2]": 3,
                "cmp r2, r2; it eq; moveq r2, r3": 2,
                "vfma.f32 s0, s1, s2": 3,
                "vmul.f32 s0, s1, s2; vadd.f32 s3, s0, s3": 3,
                "vmul.f32 s0, s1, s2; vadd.f32 s3, s4, s3": 2,
                "vldmia r0, {s0-s5}; vpush {d0-d1}; vpop {d0-d1}": 17,
            },
        ),
        ("mps2_an385", 4, {"mla r2, r2, r3, r2": 2, "smull r2, r3, r2, r3": 4}),
        ("microbit", 4, {"ldr r2, [r0]; ldr r3, [r0, #4]; str r2, [r0]": 6, "muls r2, r3": 1}),
        ("nucleo_g071rb", 3, {"nop": 1}),
        (
            "nucleo_l4r5zi",
            4,
            {
                "ldr r2, [r1]": 2,
                "ldm r1!, {r2, r3}": 3 + 5,
                "ldr r2, [r1], #16": 2 + 5,
                ".rept 200; add.w r2, r2, r3; .endr": 200,
            },
        ),
    ],
)
def test_a_loop_costs_what_the_manuals_say(board, loop_cycles, expected):
    measured = cycles_per_turn(board, list(expected))
    assert measured == {body: cycles + loop_cycles for body, cycles in expected.items()}


def test_a_loop_beyond_the_instruction_cache_waits_for_each_line():
    body = ".rept 400; add.w r2, r2, r3; .endr"
    assert cycles_per_turn("nucleo_l4r5zi", [body])[body] == pytest.approx(200 * 6, rel=0.02)


def test_a_long_run_is_sampled_without_losing_a_layer(monkeypatch):
    each = "for (volatile int n = 0; n < {}; n++) y[n & 7] = x[n & 7] * 0.3f + table[n & 1023];"
    layers = {f"{turns} turns": each.format(turns) for turns in (30_000, 5, 3000, 9000, 1)}
    exact = profile("pico", layers)
    monkeypatch.setattr(estimator, "_EXACT_INSTRUCTIONS", 1000)
    sampled = profile("pico", layers)
    assert sampled != exact and sampled == profile("pico", layers)
    assert sampled.layer_cycles == pytest.approx(exact.layer_cycles, rel=0.03, abs=700)


def test_the_trace_hook_costs_nothing_and_the_count_repeats():
    layers = {f"empty {n}": "" for n in range(20)}
    first = profile("mps2_an386", layers)
    assert first == profile("mps2_an386", layers)
    assert set(first.layer_cycles[1:-1]) == {0}
    assert first.cycles == sum(first.layer_cycles)
    assert not first.measured
