"""Loops whose cycles follow from each core's rules and the board's memories."""

import contextlib
from dataclasses import replace

import pytest

from nnmcu.boards import load_board
from nnmcu.targets.emulator import Emulator
from nnmcu.targets.estimate import counter, estimator
from nnmcu.toolchain import build
from support.libraries import library, samples

TURNS = 1000
TABLE = f"static const uint32_t table[{9 * TURNS}] __attribute__((aligned(32))) = {{1}};"


def loop(body):
    """r0 points into RAM and r1 into flash; the loop's own cost is a SUBS and a taken branch."""
    code = f".syntax unified; mov r0, %1; mov r1, %2; .balign 8; 1: {body}; subs %0, #1; bne 1b"
    clobbers = '"r0", "r1", "r2", "r3", "cc", "memory"'
    operands = f'"+l"(turns) : "r"(y), "r"(table) : {clobbers}'
    return f'int turns = {TURNS}; __asm__ volatile("{code}" : {operands});'


def profile(board, layers):
    board = load_board(board) if isinstance(board, str) else board
    image = build(library(layers, definitions=TABLE, arena_bytes=4096), board)
    with contextlib.closing(Emulator(image)) as emulator:
        return emulator.profile([samples(1)[0]])


def times(count, code):
    return f".rept {count}; {code}; .endr"


def cycles_per_turn(board, bodies, loop=loop):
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
                "ldr.w r2, [r0, #2]; nop; nop; ldr.w r2, [r0, #1]": 3 + 2 + 4,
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
        (
            "mps2_an500",
            1,
            {
                times(8, "eor r2, r2, #1; eor r3, r3, #1"): 8,
                times(8, "eor r2, r2, #1; eor r2, r2, #1"): 16 - 1,  # the last pairs with SUBS
                times(8, "smlad r2, r0, r0, r2; ldr r3, [r0]"): 8,
                times(8, "sxtb16 r3, r0; smlad r2, r0, r0, r2"): 8,
                times(8, "ldr r2, [r0]; ldr r3, [r0, #4]"): 8,
                times(8, "ldr r2, [r0]; ldr r3, [r0, #8]"): 16 - 1,
                times(8, "ldr r2, [r0, #1]; nop"): 8 * 4,
                times(8, "vfma.f32 s0, s1, s2") + "; nop": 8 * 3 - 1,
            },
        ),
        (
            "nucleo_u575zi",
            3,
            {
                times(8, "smlad r2, r0, r0, r2"): 8,
                times(8, "ldr r2, [r0]; adds r3, r2, #1"): 8 * 3,
                times(8, "ldr r2, [r0]; str r2, [r0]"): 8 * 2,
                times(8, "cmp r2, r2; it eq; moveq r2, r3; movs r3, r3"): 8 * 3,
                times(8, "vfma.f32 s0, s1, s2; vfma.f32 s3, s1, s2"): 16 * 3 - 2,
                times(8, "ldr.w r2, [r0]; eor r3, r3, #1"): 8 * 2,
                times(8, "ldr.w r2, [r1]; eor r3, r3, #1"): 8 * 3,  # on the code's bus
                "ldr r2, [r1]; adds r1, #16": 2 + 4,
            },
        ),
    ],
)
def test_a_loop_costs_what_the_rules_say(board, loop_cycles, expected):
    measured = cycles_per_turn(board, list(expected))
    assert measured == {body: cycles + loop_cycles for body, cycles in expected.items()}


def helium_loop(body):
    code = f"mov r0, %1; dls lr, %0; .balign 4; 1: {body}; le lr, 1b"
    clobbers = '"r0", "r2", "r3", "lr", "q0", "q1", "q2", "memory"'
    return f'__asm__ volatile("{code}" : : "r"({TURNS}), "r"(y) : {clobbers});'


def test_helium_overlaps_only_instructions_for_different_pipes():
    load, multiply, add = "vldrb.8 q0, [r0]", "vmladava.s8 r2, q0, q1", "vadd.i32 q2, q2, q2"
    expected = {
        f"{load}; {multiply}": 2,
        f"{load}; {multiply}; {add}": 3,
        f"{load}; {load}; {multiply}; {multiply}": 6,
        f"{multiply}; adds r3, #1": 2,
        f"vldrb.8 q0, [r0, #1]; {multiply}": 4,
        f"adds r0, #1; {times(2, load + '; ' + multiply)}; subs r0, #1": 10,
    }
    assert cycles_per_turn("mps3_an547", list(expected), helium_loop) == expected


def test_a_preload_hides_the_wait_for_flash_behind_other_work():
    work = times(19, "smlad r3, r0, r0, r3")
    plain, preloading = (f"{pld}; ldr r2, [r1], #32; {work}" for pld in ("nop", "pld [r1, #64]"))
    starved = "pld [r1, #64]; ldr r2, [r1], #32"
    cycles = {}
    for body in (plain, preloading, starved):  # each with cold caches
        cycles |= cycles_per_turn("nucleo_h7a3zi", [body])
    assert cycles[plain] - cycles[preloading] == 12
    assert cycles[starved] == 14  # the flash's own pace


def test_an_arena_beyond_the_dtcm_goes_through_the_data_cache():
    body, board = "ldr r2, [r0]; adds r0, #32", load_board("nucleo_h7a3zi")

    def cycles(board):
        image = build(library({"read": loop(body)}, definitions=TABLE, arena_bytes=40_000), board)
        return Emulator(image).profile([samples(1)[0]]).cycles

    assert round((cycles(replace(board, dtcm=None)) - cycles(board)) / TURNS) == 5


def test_a_branch_costs_only_when_it_is_mispredicted():
    steady, alternating = (f"tst %0, #{bit}; beq 2f; nop; 2:" for bit in (0, 1))
    cycles = cycles_per_turn("mps2_an500", [steady, alternating])
    assert cycles[steady] == 2
    assert 2 + 3 <= cycles[alternating] <= 3 + 6


def test_a_fault_of_the_count_is_raised_and_not_dropped(monkeypatch):
    monkeypatch.setattr(counter, "Block", None)
    with pytest.raises(TypeError):
        profile("mps2_an386", {"empty": ""})


def test_a_loop_beyond_the_instruction_cache_waits_for_each_line():
    body = ".rept 400; add.w r2, r2, r3; .endr"
    assert cycles_per_turn("nucleo_l4r5zi", [body])[body] == pytest.approx(200 * 6, rel=0.02)


def test_a_long_run_is_sampled_without_losing_a_layer(monkeypatch):
    each = "for (volatile int n = 0; n < {}; n++) y[n & 7] = x[n & 7] * 0.3f + table[n & 1023];"
    layers = {f"{turns} turns": each.format(turns) for turns in (30_000, 5, 3000, 9000, 1)}
    exact = profile("pico", layers)
    monkeypatch.setattr(estimator, "_EXACT_CYCLES", 1000)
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
