import contextlib
import dataclasses

import numpy as np
import pytest
import serial

from nnmcu.boards import load_board, resize_board
from nnmcu.errors import BadInput
from nnmcu.ir.graph import INT8, INT32, Port, Quant, Tensor
from nnmcu.targets.connect import flash
from nnmcu.targets.virtual import VirtualBoard
from nnmcu.toolchain import build
from nnmcu.toolchain.mlperf import mlperf_advice, mlperf_settings
from support.libraries import EACH, affine, library
from support.serial_line import add_timers

BOARD = load_board("stm32")


def doubler(size, quant):
    """Doubles its input, and then wipes the input slot, as a generated model may."""
    code = f"{EACH} y[i] = 2 * (x[i] - {quant.zero_point}); {EACH} model_input0(arena)[i] = 0;"
    return dataclasses.replace(
        library({"double": code}, size),
        inputs=(Port("x", Tensor("x", (size,), INT8, quant)),),
        outputs=(Port("y", Tensor("y", (size,), INT32, Quant(quant.scale))),),
    )


@contextlib.contextmanager
def runner(model, benchmark):
    virtual, image = VirtualBoard(BOARD), build(model, BOARD, benchmark)
    add_timers(virtual.chip, image)
    with virtual:
        flash(image, virtual.port)
        with serial.Serial(virtual.port, 115200, timeout=20) as port:

            def command(text):
                port.write(f"{text}%".encode())
                return port.read_until(b"m-ready\r\n").decode().splitlines()[:-1]

            port.write(b"name%")
            assert port.read_until(b"m-name-dut-[nnmcu]\r\nm-ready\r\n").endswith(b"ready\r\n")
            yield command


def load(command, data):
    assert command(f"db load {len(data)}") == [f"m-[Expecting {len(data)} bytes]"]
    replies = [command(f"db {data[at : at + 31].hex()}") for at in range(0, len(data), 31)]
    assert replies[-1] == ["m-load-done"] and not any(replies[:-1])


def results(lines):
    return [float(text) for text in lines[-1].removeprefix("m-results-[")[:-1].split(",")]


def microseconds(lines):
    start, end = (int(line.removeprefix("m-lap-us-")) for line in lines if "lap" in line)
    return end - start


def test_one_loaded_input_serves_many_timed_inferences():
    quant, data = Quant(0.5847029, 83), np.random.default_rng(0).integers(-128, 128, 490, np.int8)
    with runner(doubler(490, quant), "kws01") as command:
        assert command("profile")[1] == "m-model-[kws01]"
        assert command("infer 1 0") == ["e-[No whole input has been loaded]"]
        assert command("db load 12") == ["e-[The input is 490 bytes]"]
        assert command("db 0g") == ["e-[Invalid hex digit]"]
        assert command("x" * 500) == ["e-[Unknown command]"]
        load(command, data.tobytes())
        assert command("db print")[0] == "m-buffer-" + data[:8].tobytes().hex("-")
        once, often = command("infer 1 0"), command("infer 10 2")
    assert often[:3] == ["m-warmup-start-2", "m-warmup-done", "m-infer-start-10"]
    assert results(often) == pytest.approx(2 * (data - 83.0) * quant.scale, abs=1e-4)
    assert microseconds(often) == pytest.approx(10 * microseconds(once), rel=0.05)


def test_anomaly_detection_quantises_floats_and_scores_the_error():
    data = np.random.default_rng(0).normal(0, 30, 640).astype(np.float32)
    model = doubler(640, Quant(0.391, 89))
    tensor = model.inputs[0].tensor
    with runner(model, "ad01") as command:
        load(command, data.tobytes())
        (score,) = results(command("infer 1 0"))
    assert score == pytest.approx(
        np.mean((2 * tensor.to_real(tensor.to_raw(data)) - data) ** 2), rel=1e-4
    )


def test_a_chip_with_less_ram_than_its_profile_says_so():
    image = build(doubler(490, Quant(1.0)), resize_board(BOARD, ram_kib=1024), "kws01")
    with (
        VirtualBoard(BOARD, firmware=image.binary) as virtual,
        serial.Serial(virtual.port, 115200, timeout=20) as port,
    ):
        port.write(b"name%")
        assert port.read_until(b"profile says]").endswith(b"less RAM than its profile says]")


def test_a_model_of_another_size_is_refused():
    with pytest.raises(BadInput, match="ic01 needs a model with one input of 3072 values"):
        build(affine(), BOARD, "ic01")


def test_the_baud_rate_is_the_runners_own_unless_the_profile_states_one():
    stated = dataclasses.replace(BOARD, uart=dataclasses.replace(BOARD.uart, baud=115200))
    model = doubler(640, Quant(0.391, 89))
    assert mlperf_settings(model, BOARD, "ad01")["UART_BAUD"] == 921600
    assert mlperf_settings(model, stated, "ad01")["UART_BAUD"] == 115200


def test_the_advice_makes_a_run_last_ten_seconds():
    advice = mlperf_advice(BOARD, "kws01", milliseconds=25.0)
    assert "115200 baud" in advice and "`infer 500 10`" in advice
