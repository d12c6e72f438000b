"""Arrays and raw files give the samples that they hold, or a message that names the cause."""

from dataclasses import replace

import numpy as np
import pytest

from nnmcu.data import Reading, Samples, read_data
from nnmcu.errors import BadInput
from nnmcu.ir.graph import INT8, INT32, Quant
from support.ports import model

VALUES = np.array([[0.5, -1.25, 3.5], [4.75, 1500.5, -6.5]], np.float32)


@pytest.fixture
def read(tmp_path):
    """Saves an array as .npy or a dict as .npz, and reads it back."""

    def save_and_read(content, graph=None, **options):
        if isinstance(content, dict):
            np.savez(path := tmp_path / "data.npz", **content)
        else:
            np.save(path := tmp_path / "data.npy", content)
        return read_data(path, Reading(**options)).samples(graph or model((1, 3)))

    return save_and_read


@pytest.mark.parametrize("shape", [(5, 4, 3), (5, 1, 4, 3, 1), (5, 12), (4, 3), (12,)])
def test_the_sample_axis_axes_of_length_one_and_flattening_are_free(read, shape):
    values = np.arange(np.prod(shape), dtype=np.float64).reshape(shape)
    (found,) = read(values, model((1, 4, 3, 1))).inputs
    np.testing.assert_array_equal(found, values.reshape(-1, 1, 4, 3, 1).astype("f"), strict=True)


@pytest.mark.parametrize("names", [("x_0", "x_1"), ("in0", "in1")])
def test_arrays_go_by_number_or_by_name(read, names):
    content = {names[1]: VALUES + 1, names[0]: VALUES, "other": np.zeros(7)}
    first, second = read(content, model((1, 3), (1, 3))).inputs
    np.testing.assert_array_equal(second - first, 1)


@pytest.mark.parametrize(("inputs", "labels"), [("x", "y"), ("X", "Y"), ("x_test", "y_test")])
def test_arrays_may_be_named_as_training_scripts_name_them(read, inputs, labels):
    samples = read({labels: np.array([2, 0]), inputs: VALUES})
    np.testing.assert_array_equal(samples.inputs[0][:, 0], VALUES)
    assert list(samples.labels) == [2, 0]


def test_an_array_that_is_not_used_is_named(read):
    samples = read({"x": VALUES, "y": np.array([0.5, 1.5])})
    assert samples.labels is None and samples.notes[0].endswith(": y.")


def test_shapes_are_known_without_a_model(tmp_path):
    np.savez(tmp_path / "d.npz", labels=[0], x_1=np.zeros((1, 2)), x_0=np.zeros((1, 9, 3)))
    assert read_data(tmp_path / "d.npz").sample_shapes == [(9, 3), (2,)]


def test_only_the_inputs_own_integer_type_is_raw(read):
    graph = model((1, 3), dtype=INT8, quant=Quant(0.1, -3))
    raw = np.array([[-128, 0, 127]], np.int8)
    np.testing.assert_array_equal(graph.inputs[0].to_raw(read(raw, graph).inputs[0])[0], raw)
    np.testing.assert_array_equal(read(raw.astype(np.int16), graph).inputs[0][0], raw)


@pytest.mark.parametrize("labels", [[2, 0], [[2.0], [0.0]], [[0, 0, 1], [1, 0, 0]]])
def test_labels_are_numbers_or_one_hot(read, labels):
    assert read({"x": VALUES, "labels": labels}).labels.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("content", "shapes", "message"),
    [
        (np.array([[1, 2, 3], [4, np.nan, 6]]), [(1, 3)], "sample 1 .* nan at element 1"),
        (np.array([[1, 2, 1e300]]), [(1, 3)], "sample 0 .* not a finite float32"),
        (np.zeros((0, 3)), [(1, 3)], "no samples"),
        (np.zeros((3, 20)), [(1, 3)], "transposed"),
        (np.zeros((5, 3, 8, 8)), [(1, 8, 8, 3)], "transposed"),
        (np.zeros((5, 7)), [(1, 3)], r"shape \(5, 7\), but one sample has the shape \(1, 3\)"),
        (np.array(["a", "b", "c"]), [(1, 3)], "not real numbers"),
        (np.array([{}, 1, 2]), [(1, 3)], "not a sound .npy file"),
        ({"a": VALUES, "b": VALUES}, [(1, 3)], r"holds the arrays \['a', 'b'\]"),
        ({"x_0": VALUES, "x_1": VALUES[:1]}, [(1, 3)] * 2, "different numbers of samples"),
        ({"x": VALUES, "labels": [1, 2, 3]}, [(1, 3)], "2 samples, but labels"),
        ({"x": VALUES, "labels": [1, 0.5]}, [(1, 3)], "label of sample 1"),
        ({"x": VALUES, "labels": [[1, 1], [0, 1]]}, [(1, 3)], "label of sample 0"),
        ({"x": VALUES, "labels": [1, 3]}, [(1, 3)], "counts classes from 1 to 3"),
    ],
)
def test_bad_data_is_refused_with_its_cause(read, content, shapes, message):
    with pytest.raises(BadInput, match=message):
        read(content, model(*shapes))


def test_indices_must_be_whole(read):
    with pytest.raises(BadInput, match="not a whole number"):
        read(VALUES, model((1, 3), dtype=INT32))


@pytest.mark.parametrize("name", ["d.npy", "d.npz", "d.bin", "d.csv", "d.xlsx", "missing.npy"])
def test_foreign_and_missing_files_are_refused(tmp_path, name):
    if name != "missing.npy":
        (tmp_path / name).write_bytes(b"\x93NUMPY\x01\x00\xff")
    with pytest.raises(BadInput, match=name):
        read_data(tmp_path / name).samples(model((1, 3)))


def test_labels_may_be_names_in_an_array_that_an_option_names(read):
    content = {"x": VALUES, "kind": ["run", "sit"]}
    samples = read(content, label="kind", classes=("sit", "walk", "run"))
    assert samples.labels.tolist() == [2, 0] and not samples.notes
    assert read({"x": VALUES, "labels": [2, 0]}, label="none").labels is None
    with pytest.raises(BadInput, match="did you mean kind"):
        read(content, label="kinds")


def test_a_long_array_is_cut_into_windows_that_share_its_memory(read):
    recording = np.arange(30, dtype=np.float32).reshape(10, 3)
    samples = read({"x": recording, "labels": [0] * 5 + [2] * 5}, model((1, 4, 3)), hop=3)
    np.testing.assert_array_equal(
        samples.inputs[0][:, 0], [recording[n : n + 4] for n in (0, 3, 6)]
    )
    assert samples.labels.tolist() == [0, 2, 2] and np.shares_memory(*samples.inputs[0][:2])


@pytest.mark.parametrize("shape", [(6, 2, 3), (6, 1, 2, 3), (6, 6), (12, 3), (1, 12, 3)])
def test_a_stream_is_hops_or_one_recording(tmp_path, shape):
    np.save(tmp_path / "x.npy", np.arange(36.0).reshape(shape))
    samples, whole = read_data(tmp_path / "x.npy").hops(model((1, 5, 3)), 1, 2)
    np.testing.assert_array_equal(samples.inputs[0], np.arange(36).reshape(6, 1, 2, 3))
    assert whole.tolist() == [2, 3, 4, 5]


def test_a_clip_in_a_stream_ends_with_a_hop(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.arange(1.0, 11).reshape(2, 5), labels=[2, 0])
    samples, whole = read_data(tmp_path / "x.npz").hops(model((1, 5)), 1, 2)
    assert samples.inputs[0].ravel().tolist() == [0, 1, 2, 3, 4, 5, 0, 6, 7, 8, 9, 10]
    assert whole.tolist() == [2, 5] and samples.labels[whole].tolist() == [2, 0]


def test_the_labels_of_hops_stay_their_own(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.zeros((6, 2)), labels=[0, 0, 0, 2, 0, 0])
    samples, _ = read_data(tmp_path / "x.npz").hops(model((1, 8)), 1, 2)
    assert samples.labels.tolist() == [0, 0, 0, 2, 0, 0]


def read_raw(folder, graph, *types, **options):
    return read_data(folder, Reading(bin_types=types or None, **options)).samples(graph)


@pytest.mark.parametrize(("dtype", "scale"), [("int8", 0.5), ("float32", 1), ("int16", 1)])
def test_raw_files_come_in_counting_order_with_their_folders_as_labels(tmp_path, dtype, scale):
    for label, number in ((3, 10), (3, 2), (12, 1)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        np.full(3, number, dtype).tofile(tmp_path / str(label) / f"s{number}.bin")
    samples = read_raw(tmp_path, model((1, 3), dtype=INT8, quant=Quant(0.5)), dtype)
    assert (samples.inputs[0][:, 0, 0] / scale).tolist() == [2, 10, 1]
    assert samples.labels.tolist() == [3, 3, 12] and samples.names[1] == "3/s10.bin"


def test_the_type_of_raw_bytes_is_stated_and_unsigned_ones_are_pixels(tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes([0, 200, 255]))
    graph = model((1, 3), dtype=INT8, quant=Quant(1 / 255, -128))
    with pytest.raises(BadInput, match="give --bin-type"):
        read_raw(tmp_path, graph)
    (values,) = read_raw(tmp_path, graph, "uint8").inputs
    assert graph.inputs[0].to_raw(values).ravel().tolist() == [-128, 72, 127]
    with pytest.raises(BadInput, match="--pixel-range"):
        read_raw(tmp_path, model((1, 3), dtype=INT8, quant=Quant(0.02, 5)), "uint8")
    (values,) = read_raw(tmp_path, model((1, 3)), "uint8", pixel_range=(-1, 1)).inputs
    np.testing.assert_allclose(values.ravel(), [-1, 200 / 127.5 - 1, 1], rtol=1e-6)


def test_only_float32_needs_no_stating(tmp_path):
    VALUES[0].tofile(tmp_path / "a.bin")
    np.testing.assert_array_equal(read_raw(tmp_path, model((1, 3))).inputs[0].ravel(), VALUES[0])
    for counts in ([1, 0, 8_000_000], [-5, 7, 9]):
        np.int32(counts).tofile(tmp_path / "a.bin")
        with pytest.raises(BadInput, match="give --bin-type"):
            read_raw(tmp_path, model((1, 3)))
        assert read_raw(tmp_path, model((1, 3)), "int32").inputs[0].ravel().tolist() == counts


def test_an_empty_folder_and_a_short_file_are_refused(tmp_path):
    with pytest.raises(BadInput, match=r"holds no \.wav, .* \.bin files"):
        read_data(tmp_path)
    (tmp_path / "a.bin").write_bytes(bytes(12))
    (tmp_path / "b.bin").write_bytes(bytes(11))
    with pytest.raises(BadInput, match=r"b\.bin has 11 bytes, but one sample has 12"):
        read_raw(tmp_path, model((1, 3)), "float32")


def test_an_archive_is_measured_before_it_is_unpacked(read, monkeypatch):
    monkeypatch.setattr("nnmcu.data.samples.LARGEST_BYTES", 1000)
    with pytest.raises(BadInput, match="the limit is 1,000"):
        read({"x": np.zeros((500, 3))})


def test_a_split_keeps_labels_with_their_samples_and_a_stream_in_order():
    samples = replace(Samples([np.arange(20)]), labels=np.arange(20))
    first, rest = samples.split(0.25, stream=False)
    assert sorted([*first.labels, *rest.labels]) == list(range(20))
    assert first.inputs[0].tolist() == first.labels.tolist() != list(range(5))
    assert samples.split(0.25, stream=True)[0].labels.tolist() == list(range(5))
