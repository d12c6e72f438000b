"""What the generated files promise to those who read them and build them."""

import hashlib
import re
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import nnmcu
from nnmcu import ops
from nnmcu.api.dump import dump
from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.errors import BadInput, DoesNotFit
from nnmcu.ir.graph import FLOAT32, INT32, State, Tensor
from nnmcu.machine import Machine
from nnmcu.plan import plan
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import build
from support.command import DIGITS, ENVIRONMENT, HOSTILE, KEYWORDS, STREAM
from support.layers import Layers, samples

GCC = "arm-none-eabi-gcc"
CLANG = "clang --target=arm-none-eabi -isystem /usr/lib/arm-none-eabi/include"
M4 = "-mthumb -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16"
M0 = "-mthumb -mcpu=cortex-m0plus"
LINK = "-nostartfiles --specs=nano.specs -Wl,-e,model_run,--fatal-warnings"
STRICT = "-std=c99 -Wall -Wextra -Wpedantic -Werror"
FILES = {
    "int8": KEYWORDS / "model.tflite",
    "float": DIGITS / "model.onnx",
    "recurrent": STREAM / "model.keras",
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@cache
def compiled(kind, board="stm32", **options):
    return nnmcu.compile(nnmcu.load(FILES[kind]), board, **options)


def write(library):
    for name, text in library.files.items():
        Path(name).write_text(text)


def shell(command, fails=False):
    done = subprocess.run(command, shell=True, capture_output=True, env=ENVIRONMENT)
    said = (done.stdout + done.stderr).decode()
    assert bool(done.returncode) == fails, said
    return said


def run_on_host(library, main, flags="-O1", fails=False):
    write(library)
    Path("main.c").write_text(f'#include <stdio.h>\n#include "{library.name}.h"\n{main}\n')
    shell(f"gcc {STRICT} {flags} -I. main.c {library.name}.c -lm")
    return shell("./a.out", fails)


def test_the_header_states_what_it_came_from():
    header = compiled("int8", optimize="ram").library.files["model.h"]
    assert f'_SHA256 "{hashlib.sha256(FILES["int8"].read_bytes()).hexdigest()}"' in header
    assert f'_VERSION "{shell("nnmcu --version").split()[1]}"' in header
    assert re.search(r'_OPTIONS ".*--precision auto.*--board nucleo_l4r5zi --optimize ram', header)
    assert str(KEYWORDS) not in header


def test_two_processes_write_the_same_bytes():
    for seed in (1, 2):
        model = f"{FILES['recurrent']} --calib {STREAM / 'calib.npy'} --precision int8"
        shell(f"PYTHONHASHSEED={seed} nnmcu generate {model} --board stm32 --out c{seed}")
    shell("diff -r c1 c2")


def test_symbols_and_comments_say_what_things_are():
    files = compiled("int8").library.files
    source, assembly = files["model.c"], files["model_kernels.S"]
    assert "model_layer0_conv(" in source and "model_layer0_weights[]" in source
    assert not re.search(r"\+ 0\b(?![.x])|\(const void \*\)\(\(|routine\d|data\d", source)
    routines = re.findall(r"^(model_\w+):$", assembly, re.MULTILINE)
    assert routines and all(f" * void {symbol}(" in assembly for symbol in routines)
    assert assembly.count(".cfi_startproc") == len(routines)


def test_bands_are_a_loop():
    def library(height):
        layers = Layers(np.random.default_rng(0), "int8", mixed=False)
        x, window = layers.input(1, height, 8, 2), ops.Window((3, 3)).same(height, 8)
        for channels in (16, 16, 2):
            x = layers.weighted(ops.Conv, (channels, 3, 3, x.shape[3]), x, window=window)
        program = plan(layers.builder.finish(layers.inputs, [x]), load_board("pico").machine, "ram")
        return len(program.calls), emit(program).files["model.c"]

    calls, source = library(128)
    assert calls > 90 and source.count("MODEL_TRACE(") < calls / 2


def sine_of_large_angles():
    layers = Layers(np.random.default_rng(0), "float32")
    x = layers.builder.binary("mul", layers.input(8), 1e30)
    y = layers.builder.binary("pow", layers.add(ops.Unary("sin"), x), 3.3)
    return layers.builder.finish(layers.inputs, [layers.add(ops.Unary("gelu"), y)])


def random_layers(dtype):
    layers = Layers(np.random.default_rng(1), dtype)
    kinds = "conv", "conv3x3", "conv_wide", "depthwise", "dense", "pool", "rows", "unary", "matmul"
    outputs = [getattr(layers, kind)() for kind in kinds]
    return layers.builder.finish(layers.inputs, outputs)


@pytest.mark.parametrize(("board", "core"), [("nucleo_l4r5zi", M4), ("pico", M0)], ids=["m4", "m0"])
@pytest.mark.parametrize("kind", ["int8", "int16", "float32", "sine", "recurrent"])
def test_the_stack_stays_within_its_bound(kind, board, core):
    if kind == "recurrent":
        graph = compiled(kind).model.graph
    else:
        graph = sine_of_large_angles() if kind == "sine" else random_layers(kind)
    library = emit(plan(graph, load_board(board).machine))
    sample = [samples(np.random.default_rng(0), port.tensor, 1) for port in graph.inputs]
    measured = Emulator(build(library, load_board(board))).profile(sample).stack_bytes
    assert measured <= library.stack_bytes <= measured + 1024
    assert f"#define MODEL_STACK_BYTES {library.stack_bytes}\n" in library.files["model.h"]
    if kind in ("int8", "float32"):
        write(library)
        shell(f"{GCC} {core} {STRICT} -O3 -c model.c")


def test_gcc_tells_if_a_frame_outgrows_the_bound():
    write(compiled("int8").library)
    with open("model.c", "a") as source:
        source.write(
            "void large(void) { char bytes[4000]; model_reset(bytes); NN_OPAQUE(bytes[9]); }"
        )
    assert "stack usage is 40" in shell(f"{GCC} {M4} -Og -c model.c")


@pytest.mark.parametrize(
    ("kind", "board", "core", "assembly_flags"),
    [
        ("float", "stm32", M4, "-mcpu=cortex-m4"),  # as Arduino's mbed core gives them
        ("float", "stm32", M4, ""),  # as Adafruit's SAMD core does
        ("int8", "stm32", M4, ""),
        ("float", "stm32", "-mthumb -mcpu=cortex-m4 -mfloat-abi=soft", ""),
        ("int8", "stm32", "-mthumb -mcpu=cortex-m33 -mfloat-abi=hard", ""),
        ("int8", "pico", M0, ""),
    ],
)
def test_the_assembly_builds_whatever_its_flags(kind, board, core, assembly_flags):
    write(compiled(kind, board).library)
    shell(f"{GCC} {assembly_flags} -x assembler-with-cpp -c model_kernels.S")
    shell(f"{GCC} {core} {LINK} model.c model_kernels.o -lm")


@pytest.mark.parametrize(
    ("compiler", "flag", "option", "machine_option"),
    [
        (GCC, "-ffixed-r9", "--reserve-r9", {"reserves_r9": True}),
        (CLANG, "-ffixed-r9", "--reserve-r9", {"reserves_r9": True}),
        (GCC, "-mno-unaligned-access", "--aligned-access", {"unaligned_access": False}),
    ],
    ids=["r9", "r9 with clang", "unaligned"],
)
def test_a_flag_that_the_code_would_break_stops_the_build(compiler, flag, option, machine_option):
    write(compiled("int8").library)
    assert option in shell(f"{compiler} {M4} {flag} -c model.c", fails=True)
    machine = replace(load_board("stm32").machine, **machine_option)
    write(emit(plan(compiled("int8").model.graph, machine)))
    shell(f"{compiler} {M4} {flag} {STRICT} -c model.c")


def test_code_that_cannot_check_for_it_leaves_r9_alone():
    assert not re.search(r"\br9\b", compiled("int8", "pico").library.files["model_kernels.S"])


def test_files_of_two_models_do_not_build_together():
    old, new = (compiled("int8", optimize=goal).library for goal in ("ram", "speed"))
    for stale, said in (("model.h", "another model.c"), ("model_kernels.S", "undefined reference")):
        write(replace(new, files=new.files | {stale: old.files[stale]}))
        assert said in shell(f"{GCC} {M4} {LINK} model.c model_kernels.S", fails=True)


@pytest.mark.parametrize("name", ["nnmcu_support", "nn", "NNMCU", "main", "arena", "in0"])
def test_any_name_that_is_accepted_builds(name):
    library = nnmcu.compile(compiled("int8").model, None, name=name).library
    write(library)
    shell(f"gcc {STRICT} -I. -fsyntax-only {name}.c")


@pytest.mark.parametrize("name", ["features", "Math", "endian", "newlib"])
def test_a_name_that_hides_a_system_header_is_refused(name):
    with pytest.raises(BadInput, match=f"would hide.*\n.*{name}_model"):
        nnmcu.compile(compiled("int8").model, None, name=name)


def test_class_names_stay_text():
    names = ["yes", HOSTILE, "ü1", "??=", "", "%s"]
    library = emit(plan(compiled("float").model.graph, Machine()), class_names=names)
    main = """int main(void) {
        const char *const names[] = MODEL_CLASS_NAMES;
        for (int n = 0; n < MODEL_CLASS_COUNT; n++) printf("%s|", names[n]);
    }"""
    assert run_on_host(library, main) == "".join(f"{name}|" for name in names)


def test_fast_math_changes_no_output():
    library = compiled("recurrent", None).library
    main = """static uint64_t arena[MODEL_ARENA_BYTES / 8 + 1], state[MODEL_STATE_BYTES / 8 + 1];
    int main(void) {
        model_reset(state);
        for (int step = 0; step < 50; step++) {
            for (int i = 0; i < MODEL_INPUT0_SIZE; i++) model_input0(arena)[i] = step % 7 - i;
            model_run(arena, state, model_input0(arena), model_output0(arena));
            printf("%a ", model_output0(arena)[0]);
        }
    }"""
    assert run_on_host(library, main, "-Ofast") == run_on_host(library, main, "-O1")
    shell(f"{CLANG} {M4} {STRICT} -Ofast -c model.c")


def test_an_input_in_another_place_of_the_arena_traps():
    builder, inputs = ops.Builder(), [Tensor(name, (4,)) for name in "ab"]
    library = emit(plan(builder.finish(inputs, [builder.binary("sub", *inputs)]), Machine()))
    main = """static uint64_t arena[MODEL_ARENA_BYTES / 8];
    int main(void) {
        float own[4] = {5}, y[4], *a = model_input0(arena), *b = model_input1(arena);
        a[0] = 9, b[0] = 2;
        model_run(arena, 0, %s, y);
        printf("%%g", y[0]);
    }"""
    assert run_on_host(library, main % "own, b") == "3"
    run_on_host(library, main % "own, a", fails=True)


def test_indices_are_rounded_and_saturate():
    builder, indices = ops.Builder(), Tensor("indices", (4,), INT32)
    table = ops.constant(np.arange(5.0))
    graph = builder.finish([indices], [builder.add(ops.Gather(), table, indices)])
    main = """int main(void) {
        const float real[] = {2.9999f, -1.0f, 1e20f, -1e20f};
        int32_t raw[4];
        model_quantize_input0(real, raw);
        for (int i = 0; i < 4; i++) printf("%d ", raw[i]);
    }"""
    assert run_on_host(emit(plan(graph, Machine())), main) == "3 -1 2147483647 -2147483648 "


def test_an_initial_state_that_repeats_is_stored_once():
    builder, x, before = ops.Builder(), Tensor("x", (1, 10)), Tensor("past", (500, 10))
    after = builder.add(ops.Concat(0), builder.slice(before, 0, range(1, 500)), x)
    initial = np.tile(np.arange(10, dtype=FLOAT32), (500, 1))
    total = builder.add(ops.Reduce("sum", (0,)), after)
    library = emit(plan(builder.finish([x], [total], [State(before, after, initial)]), Machine()))
    assert len(library.files["model.c"]) < 5000 and library.arena_bytes < 100
    main = """static uint64_t arena[MODEL_ARENA_BYTES / 8], state[MODEL_STATE_BYTES / 8];
    int main(void) {
        float x[10] = {0}, y[10];
        model_reset(state);
        model_run(arena, state, x, y);
        printf("%g", y[9]);
    }"""
    assert run_on_host(library, main) == str(9 * 499)


def test_a_model_that_lacks_both_flash_and_ram_is_told_so():
    layers = Layers(np.random.default_rng(0), "float32")
    y = layers.weighted(ops.Dense, (8, 9000), layers.input(1, 9000))
    small = Machine(ram_bytes=35_000, flash_bytes=100_000)
    with pytest.raises(DoesNotFit, match=r"B of flash, .* about 36,000 B of RAM, 1,000 B more"):
        plan(layers.builder.finish(layers.inputs, [y]), small)


def test_each_stage_can_be_read():
    convolutions, loop = compiled("int8"), compiled("recurrent")
    graph = dump(convolutions.model, "graph").splitlines()
    assert len(graph) == len(convolutions.model.graph.nodes) + 2
    assert re.search(r"= Conv\(%\d+, .*weights=int8\[.*size=\(\d+,\d+\)", "\n".join(graph))
    assert re.search(r"^state %1: float32.*^next %1 = %", dump(loop, "graph"), re.M | re.S)
    layers, text = convolutions.library.layers, dump(convolutions, "plan")
    assert text.startswith(f"arena {convolutions.library.arena_bytes:,} B")
    assert all(f"\n{n} {layer.name}: {layer.kernel};" in text for n, layer in enumerate(layers))
    text = dump(convolutions, "candidates")
    assert text.count(" candidates\n") == text.count("\n  * ") > 0
    with pytest.raises(BadInput, match="not compiled"):
        dump(convolutions.model, "plan")
