"""Builds the firmware: the board's runner, which is compiled once, and then the model."""

from nnmcu.boards import Board
from nnmcu.boards.profile import LEAST_STACK_BYTES, Memory
from nnmcu.bundled import bundled
from nnmcu.emit.library import Library
from nnmcu.errors import DoesNotFit
from nnmcu.projects.glue import glue_source, trace_macro
from nnmcu.text import largest
from nnmcu.toolchain.compiler import Job, run_cached
from nnmcu.toolchain.image import Image, read_image
from nnmcu.toolchain.mlperf import mlperf_settings

_MOST_STACK_BYTES = 8192
_WAY_OUT = "`nnmcu analyze` lists the boards that hold the model"
# Our own runner calls no library, so that all library code in the image counts as the model's.
_RUNNER_FLAGS = "-Os -std=c11 -ffreestanding -fno-jump-tables -Wall -Wextra -I. -r -nostdlib"
_MODEL_FLAGS = (
    "-iquote model -iquote runner -O2 -ffunction-sections -fdata-sections -nostartfiles"
    " --specs=nano.specs -Wl,--gc-sections,--nmagic,--no-check-sections -T link.ld"
)


def build(library: Library, board: Board, mlperf: str | None = None) -> Image:
    """The image that both the emulator and the board run.

    If `mlperf` names an MLPerf Tiny benchmark, it speaks that suite's protocol and not our own.
    """
    model_bytes = library.arena_bytes + library.state_bytes
    _check_ram(library, board, model_bytes)
    files = {f"model/{name}": text.encode() for name, text in library.files.items()}
    files["glue.c"] = glue_source(library, arena_section=".noinit").encode()
    sources = [name for name in files if name.endswith((".c", ".S"))]
    files |= firmware_files("runner/nnmcu_runner.h")
    benchmark = {} if mlperf is None else mlperf_settings(library, board, mlperf)
    files["runner.o"] = run_cached(_runner_job(board, benchmark))
    trace = f"-D{trace_macro(library)}=nnmcu_trace"
    arguments = [*board.cpu.compiler_flags, *_MODEL_FLAGS.split(), trace, "runner.o", *sources]

    def link(model_ram: Memory) -> Image:
        script = {"link.ld": _linker_script(board, model_ram)}
        return read_image(run_cached(Job(files | script, [*arguments, "-lm"])), library, board)

    # The C library's variables go with the arena, so only the linker can decide a close call.
    dtcm = board.dtcm if board.dtcm and model_bytes <= board.dtcm.nbytes else None
    image = link(dtcm or board.ram)
    if dtcm and image.symbols["nnmcu_data"] < dtcm.origin:
        image = link(board.ram)
    _check_flash(image)
    _check_ram(library, board, image.ram_bytes + LEAST_STACK_BYTES)
    return image


def _runner_job(board: Board, mlperf: dict[str, object]) -> Job:
    chip, uart = board.chip, board.uart
    settings: dict[str, object] = {
        board.core.upper().replace("-", "_"): 1,
        "CLOCK_MHZ": board.clock_mhz,
        "UART": uart.peripheral,
        "UART_BAUD": board.baud,
        "TX_PIN": chip.pin_number(uart.tx) or 0,
        "RX_PIN": chip.pin_number(uart.rx) or 0,
        "PIN_FUNCTION": uart.function,
        "CHIP_ID": board.bootloader.chip_id if board.bootloader else 0,
        **mlperf,
    }
    runner = ["mlperf.c"] if mlperf else ["serve.c", "runner/nnmcu_runner.c"]
    parts = ["startup.c", f"hal/{chip.hal}.[cS]", f"timer/{chip.timer}.c", *runner]
    sources = firmware_files(*parts)
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    arguments = [*board.cpu.compiler_flags, *_RUNNER_FLAGS.split(), *defines, *sources]
    return Job(sources | firmware_files("**/*.h"), arguments)


def firmware_files(*patterns: str) -> dict[str, bytes]:
    folder = bundled("firmware")
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _linker_script(board: Board, model_ram: Memory) -> bytes:
    memory = {
        "FLASH_START": board.flash.origin,
        "RAM_START": board.ram.origin,
        "RAM_END": board.ram.end,
        "MODEL_RAM_END": model_ram.end,
        "MOST_STACK": _MOST_STACK_BYTES,
    }
    symbols = "".join(f"{name} = {value:#x};\n" for name, value in memory.items())
    return symbols.encode() + firmware_files("sections.ld")["sections.ld"]


def _check_flash(image: Image) -> None:
    if image.flash_bytes > image.board.flash_bytes:
        constants = [(layer.constant_bytes, layer.name) for layer in image.library.layers]
        code_bytes = image.flash_bytes - sum(nbytes for nbytes, _ in constants)
        raise DoesNotFit(
            f"{_excess(image.board, 'flash', image.flash_bytes, image.board.flash_bytes)};"
            f" {code_bytes:,} B are code, and the largest constants are those of"
            f" {largest(constants)}",
            _WAY_OUT,
        )


def _check_ram(library: Library, board: Board, needed_bytes: int) -> None:
    if needed_bytes > board.ram_bytes:
        buffers = [(region.nbytes, region.name) for region in library.regions]
        raise DoesNotFit(
            f"{_excess(board, 'RAM', needed_bytes, board.ram_bytes)}; the largest buffers are"
            f" {largest([*buffers, (library.state_bytes, 'the state')])}",
            _WAY_OUT,
        )


def _excess(board: Board, memory: str, needed_bytes: int, board_bytes: int) -> str:
    return (
        f"the firmware needs {needed_bytes:,} bytes of {memory}, which is"
        f" {needed_bytes - board_bytes:,} more than the {board_bytes:,} of {board.name}"
    )
