from dataclasses import replace

import numpy as np
import pytest

import nnmcu
from nnmcu import api
from nnmcu.ir.graph import INT8, Quant, Tensor
from nnmcu.ops import Builder, Convert, Unary
from nnmcu.report.agreement import Rule
from support.command import KEYWORDS, STREAM


@pytest.fixture(scope="module")
def stream():
    model = nnmcu.load(STREAM / "model.keras", calib=np.load(STREAM / "calib.npy")[::4])
    return nnmcu.compile(model, "stm32"), np.load(STREAM / "test.npz")["x"][70:90]


@pytest.fixture(scope="module")
def keywords():
    model = nnmcu.load(KEYWORDS / "model.tflite")
    return nnmcu.compile(model, "stm32"), np.load(KEYWORDS / "test.npz")["x"][:4]


def test_the_package_offers_the_api():
    assert nnmcu.__all__ == api.__all__
    assert all(getattr(nnmcu, name) is getattr(api, name) for name in api.__all__)


def test_steps_equal_a_run_and_nothing_is_printed(stream, capfd):
    compiled, x = stream
    with nnmcu.connect(compiled) as device:
        (whole,) = device.run(x)
        (carried_on,) = device.run(x)
        device.reset()
        steps = [device.step(each)[0] for each in x]
        assert "<iframe" in nnmcu.compare(device, x)._repr_html_()
    np.testing.assert_array_equal(steps, whole)
    assert whole.shape == (20, 3) and not np.array_equal(carried_on, whole)
    assert capfd.readouterr() == ("", "")


def test_intermediate_tensors_come_from_the_device(keywords):
    compiled, x = keywords
    with nnmcu.connect(compiled) as device:
        first, *_, last = device.tensors(x[0]).values()
        np.testing.assert_array_equal(last[0], device.step(x[0])[0])
        with pytest.raises(nnmcu.NnmcuError, match="one sample"):
            device.step(x)
    assert first.shape == (1, 16, 8, 16) and first.min() == 0 < first.max()


@pytest.mark.parametrize("model", ["keywords", "stream"])
def test_the_first_layer_that_differs_is_found(model, request):
    """The code is made to spoil the output of one layer."""
    compiled, x = request.getfixturevalue(model)
    library = compiled.library
    probe = library.probes[1]
    start = f"MODEL_TRACE({probe.layer + 1});"
    each = f"for (int i = 0; i < {probe.tensor.nbytes}; i++)"
    spoil = f"{each} ((char *)arena)[{probe.offset} + i] += 64;"
    source = library.files["model.c"].replace(start, spoil + start)
    broken = replace(compiled, library=replace(library, files=library.files | {"model.c": source}))
    with nnmcu.connect(broken) as device:
        report = nnmcu.compare(device, x)
    assert not report.passed
    assert report.first_differing_layer == library.layers[probe.layer].name


def test_wrong_choices_are_named(keywords):
    with pytest.raises(nnmcu.NnmcuError, match="did you mean speed"):
        nnmcu.compile(keywords[0].model, "pico", optimize="sped")
    with pytest.raises(nnmcu.NnmcuError, match="for a board"):
        nnmcu.connect(nnmcu.compile(keywords[0].model, None))


def test_integers_must_be_equal_and_floats_nearly():
    integers, floats = Tensor("y", (2,), INT8, Quant(0.1)), Tensor("y", (2,))
    rule = Rule()
    assert rule.differences(integers, np.int8([127, 1]), np.int8([127, 0])).tolist() == [0, 1]
    host = np.float32([10, 0, 0])
    assert rule.differences(floats, host + np.float32([0, 9e-4, 2e-3]), host).tolist() == [0, 0, 1]
    assert rule.differences(floats, np.float32([np.nan, 1]), np.float32([np.nan, 1])).any()


def test_only_quantised_float_arithmetic_is_excused_from_equality():
    x, builder, steps = Tensor("x", (4,)), Builder(), (INT8, Quant(0.1))
    plain = builder.add(Convert(), x, to=steps)
    rounded = builder.add(Convert(), builder.add(Unary("tanh"), x), to=steps)
    assert Rule.of(builder.finish([x], [plain, rounded])).rounded_floats == {rounded}


def test_only_a_sigmoid_may_lose_its_tiny_values():
    x, builder = Tensor("x", (1,)), Builder()
    sigmoid, exp = (builder.add(Unary(kind), x) for kind in ("sigmoid", "exp"))
    rule = Rule.of(builder.finish([x], [sigmoid, exp]))
    device, host = np.float32([1e-20]), np.float32([1e-30])
    assert rule.differences(exp, device, host) and not rule.differences(sigmoid, device, host)
    assert rule.differences(sigmoid, np.float32([2e-6]), host)
