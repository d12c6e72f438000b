"""Data files give the samples that they hold, or a message that names the cause."""

from dataclasses import replace

import numpy as np
import pytest

from nnmcu.data import Samples, read_data
from nnmcu.errors import BadInput
from nnmcu.ir.graph import INT8, INT32, Graph, Port, Quant, Tensor

VALUES = np.array([[0.5, -1.25, 3.5], [4.75, 1500.5, -6.5]], np.float32)
CLEAN = "a,b,c,label\n0.5,-1.25,3.5,2\n4.75,1500.5,-6.5,0\n"


def model(*shapes, **fields):
    ports = tuple(Port(f"in{n}", Tensor("x", shape, **fields)) for n, shape in enumerate(shapes))
    return Graph(ports, (Port("y", Tensor("y", (1, 3))),), ())


@pytest.fixture
def read(tmp_path):
    """Saves text as .csv, an array as .npy or a dict as .npz, and reads it back."""

    def save_and_read(content, graph=None):
        if isinstance(content, str):
            (path := tmp_path / "données 1.csv").write_bytes(content.encode())
        elif isinstance(content, dict):
            np.savez(path := tmp_path / "data.npz", **content)
        else:
            np.save(path := tmp_path / "data.npy", content)
        return read_data(path).samples(graph or model((1, 3)))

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
        ("1.5,2\n3.5,4\n5.5,6\n", [(1, 3)], "transposed"),
        ("", [(1, 3)], "no rows of numbers"),
        ("1,2,3\n4,5\n6,7,8\n", [(1, 3)], "line 2 has 2 values"),
        ("1,2,3\n4,,6\n", [(1, 3)], "line 2, column 2: '' is not a number"),
        ("1,2,3\n4,NaN,6\n", [(1, 3)], "sample 1 .* nan"),
        ("NA,NA,3\n4,5,6\n", [(1, 3)], "line 1, column 1: 'NA' is not a number"),
        ("1;2;1,234\n", [(1, 3)], "decimals or thousands"),
        ("1.5;2;12,5\n", [(1, 3)], "decimals or thousands"),
        ("1,5,6,0\n0,7,8,1\n", [(1, 3)], "not clear which one holds the labels"),
        ("a,b,label\n1.5,2.5,0\n3.5,4.5,1\n", [(1, 3)], "2 columns of values, but a sample has 3"),
        (",a,b\n0,1.5,2.5\n1,3.5,4.5\n", [(1, 3)], "2 columns of values, but a sample has 3"),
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


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.split("\n", 1)[1],
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "  "),
        CLEAN.replace(",", " , ").replace("\n", ",\n,,,\n\n"),
        CLEAN.replace("-", "\N{MINUS SIGN}").replace("1500.5", '"1.5005E+03"'),
        "Run 7, exported 2024\n\n" + CLEAN,
        "# a comment\n" + CLEAN + "# 2 rows; the end\n",
        "2,0.5,-1.25,3.5\n0,4.75,1500.5,-6.5\n",
        "x,Class,y,z\n0.5,2,-1.25,3.5\n4.75,0,1500.5,-6.5\n",
        ",0,1,2,label\n0,0.5,-1.25,3.5,2\n1,4.75,1500.5,-6.5,0\n",
    ],
)
def test_tables_as_people_save_them(read, text):
    samples = read(text)
    np.testing.assert_array_equal(samples.inputs[0][:, 0], VALUES)
    assert samples.labels.tolist() == [2, 0]


def test_a_column_of_class_names_is_left_out_with_a_note(read):
    samples = read("0.5,-1.25,3.5,cat\n4.75,1500.5,-6.5,dog\n")
    np.testing.assert_array_equal(samples.inputs[0][:, 0], VALUES)
    assert samples.labels is None and "not used" in samples.notes[0]


def test_a_row_holds_every_input_or_a_table_holds_one_sample(read):
    first, second = read(CLEAN, model((1, 1), (1, 2))).inputs
    np.testing.assert_array_equal(np.concatenate([first, second], -1)[:, 0], VALUES)
    (whole,) = read("x,y,z\n0.5,-1.25,3.5\n4.75,1500.5,-6.5\n", model((1, 2, 3))).inputs
    np.testing.assert_array_equal(whole, VALUES[None, None])


@pytest.mark.parametrize(("dtype", "scale"), [("i1", 0.5), ("<f4", 1)])
def test_raw_files_come_in_counting_order_with_their_folders_as_labels(tmp_path, dtype, scale):
    for label, number in ((3, 10), (3, 2), (12, 1)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        np.full(3, number, dtype).tofile(tmp_path / str(label) / f"s{number}.bin")
    samples = read_data(tmp_path).samples(model((1, 3), dtype=INT8, quant=Quant(0.5)))
    assert (samples.inputs[0][:, 0, 0] / scale).tolist() == [2, 10, 1]
    assert samples.labels.tolist() == [3, 3, 12]


def test_an_empty_folder_and_a_short_file_are_refused(tmp_path):
    with pytest.raises(BadInput, match=r"no \.bin files"):
        read_data(tmp_path)
    (tmp_path / "a.bin").write_bytes(bytes(12))
    (tmp_path / "b.bin").write_bytes(bytes(11))
    with pytest.raises(BadInput, match=r"b\.bin has 11 bytes, but one sample has 12"):
        read_data(tmp_path).samples(model((1, 3)))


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
