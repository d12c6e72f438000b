"""Tables give the samples that they hold, or a message that names the cause. Nothing is guessed."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from nnmcu.data import Reading, read_data
from nnmcu.errors import BadInput
from nnmcu.ir.graph import INT32
from support.ports import model

FILES = Path(__file__).with_name("files")
VALUES = np.array([[0.5, -1.25, 3.5], [4.75, 1500.5, -6.5]], np.float32)
CLEAN = "a,b,c,label\n0.5,-1.25,3.5,2\n4.75,1500.5,-6.5,0\n"
BARE = CLEAN.split("\n", 1)[1]


@pytest.fixture
def read(tmp_path):
    def save_and_read(content, graph=None, **options):
        path = content
        if isinstance(content, str):
            (path := tmp_path / "données 1.csv").write_bytes(content.encode())
        return read_data(path, Reading(**options)).samples(graph or model((1, 3)))

    return save_and_read


def log(rows, times=None, labels=None):
    """Row n holds n and -n."""
    times, labels = times or range(rows), labels or [0] * rows
    return "time,a,b,label\n" + "".join(f"{times[n]},{n},{-n},{labels[n]}\n" for n in range(rows))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace(",", ";").replace(".", ","), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", "  "), {}),
        (CLEAN.replace(",", " , ").replace("\n", ",\n,,,\n\n"), {}),
        (CLEAN.replace("-", "\N{MINUS SIGN}").replace("1500.5", '"1.5005E+03"'), {}),
        ("Run 7, exported 2024\n\n" + CLEAN, {}),
        ("rate,50\ngain,2\n" + CLEAN, {}),
        ("# a comment\n" + CLEAN + "# 2 rows; the end\n", {}),
        ("# " + CLEAN, {}),
        ("a,b,c,label\ng,g,g,class\n" + BARE, {}),
        ("x,Class,y,z\n0.5,2,-1.25,3.5\n4.75,0,1500.5,-6.5\n", {}),
        (",0,1,2,label\n0,0.5,-1.25,3.5,2\n1,4.75,1500.5,-6.5,0\n", {}),
        ("label,1,2,3\n2,0.5,-1.25,3.5\n0,4.75,1500.5,-6.5\n", {}),
        ("ID,Time (s),a,b,c,label\n7,0.1,0.5,-1.25,3.5,2\n3,0.2,4.75,1500.5,-6.5,0\n", {}),
        ("date,time,a,b,c,label\n1/2/24,9:00,0.5,-1.25,3.5,2\n1/2/24,9:01,4.75,1500.5,-6.5,0", {}),
        (BARE, {"label": "4"}),
        ("2,0.5,-1.25,3.5\n0,4.75,1500.5,-6.5\n", {"label": "1"}),
        (CLEAN.replace("label", "y"), {"label": "Y"}),
        (CLEAN, {"features": ("a:c",)}),
        (CLEAN.replace(",2\n", ",3\n").replace(",0\n", ",1\n"), {"classes": ("1", "2", "3")}),
        (CLEAN, {"classes": ("sit", "walk", "run")}),
        (
            "who,c,b,kind,a\nann,3.5,-1.25,run,0.5\nbo,-6.5,1500.5,sit,4.75\n",
            {"features": ("a", "b", "2"), "label": "kind", "classes": ("sit", "walk", "run")},
        ),
    ],
)
def test_tables_as_people_save_them(read, text, options):
    samples = read(text, **options)
    np.testing.assert_array_equal(samples.inputs[0][:, 0], VALUES)
    assert samples.labels.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.5,2\n3.5,4\n5.5,6\n", "transposed"),
        ("", "no rows of numbers"),
        ("a,b,c\n", "no rows of numbers"),
        ("1,2,3\n4,5\n6,7,8\n", "line 2 has 2 cells"),
        ("2.5,3\n4,5,6\n6,7,8\n", "line 1 has 2 cells"),
        ("a,b\n4,5,6\n6,7,8\n", "line 1 has 2 cells"),
        ("1,2,3\n4,,6\n", "line 2, column 2: '' is not a number"),
        (",,3\n4,5,6\n", "line 1, column 1: '' is not a number"),
        ("a,b,c\n1,,\n4,5,6\n", r"line 2, column 2 \(b\): '' is not a number"),
        ("1,2,3\n4,1_0,6\n", "'1_0' is not a number"),
        ("a,b,c\n#DIV/0!,2,3\n4,5,6\n", r"line 2, column 1 \(a\): '#DIV/0!' is not a number"),
        ("1,2,3\n4,NaN,6\n", "line 2 holds nan"),
        ("1,2,3\n4,1e99,6\n", "line 2 holds inf"),
        ("NA,NA,3\n4,5,6\n", "line 1, column 1: 'NA' is not a number"),
        ("1;2;1,234\n", "decimals or thousands"),
        ("1.5;2;12,5\n", "decimals or thousands"),
        ("113;-356;1.280\n94;-1.446;723\n", "the point in '1.280' may mark decimals or"),
        ("z,y,x\n1.5,2,3\n", "'y' is out of order"),
        ("f1,f10,f2\n1.5,2,3\n", "'f2' is out of order"),
        ("label,a,b,c\nrun,1,2,3\nrun.,4,5,6\nsit,1,2,3\n", "both 'run' and 'run.'"),
        ("0,1,2\n3,4,5\n", "may number the columns, or be a sample"),
        (BARE, "4 columns with no headings(?s:.*)--label 4 is enough"),
        (CLEAN.replace("label", "y"), "'a', 'b', 'c', 'y'(?s:.*)--label y is enough"),
        ("a,b,label\n1.5,2.5,0\n3.5,4.5,1\n", "2 of them would be features, but a sample has 3"),
        (",a,b\n0,1.5,2.5\n1,3.5,4.5\n", "2 of them would be features"),
        ("time,a,b\n0,1.5,2.5\n1,3.5,4.5\n", "2 of them would be features"),
        ("time,a,b,c\n5,1,2,3.5\n3,1,2,4.5\n", "goes up and down"),
        ("target,a,b,c\n0.5,1,2,3.5\n", r"\(target\) may be a feature, or what the model predicts"),
        ("class,age,fare,alive\n1,30,7.5,0\n2,40,9.5,1\n", r"\(alive\) may be a feature, or the"),
        ("id,a,b,fault\n1,0.5,1.5,0\n2,0.5,1.5,1\n", r"\(fault\) may be a feature, or the label"),
        ("label,a,b,c\n,1,2,3\n1,4,5,6\n", "line 2 has no label"),
        ("label,a,b,c\nrun,1,2,3\nRun,4,5,6\nsit,1,2,3\n", "both 'run' and 'Run'"),
        ("label,a,b,c\n0,1,2,3\nl,4,5,6\n2,1,2,3\n", "holds numbers, and also 'l'"),
        ("label,a,b,c\n1,1,2,3\n3,4,5,6\n", "counts classes from 1 to 3"),
    ],
)
def test_a_bad_or_ambiguous_table_is_refused_with_its_cause(read, text, message):
    with pytest.raises(BadInput, match=message):
        read(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ("a", "b", "d")}, "'d' is none of them"),
        ({"features": ("1:4",), "label": "4"}, "both a feature and the label"),
        ({"label": "lable"}, "none is the label 'lable'"),
        ({"classes": ("1", "2", "3")}, "has the class '0', which is none of 1, 2, 3"),
        ({"window": 5}, "the model takes 1 steps"),
    ],
)
def test_an_option_that_contradicts_the_table_is_refused(read, options, message):
    with pytest.raises(BadInput, match=message):
        read(CLEAN, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("txyz.csv", None),
        ("xyz_names.csv", None),
        ("xyz_activity.csv", {"label": "activity"}),
        ("motor.csv", {"label": "fault"}),
    ],
)
def test_no_axis_is_taken_for_a_label_and_no_current_for_a_row_number(read, name, options):
    if options:
        with pytest.raises(BadInput, match=f"--label {options['label']} is enough"):
            read(FILES / name)
    right = np.loadtxt(FILES / "xyz.csv", np.float32, delimiter=",", skiprows=1)
    np.testing.assert_array_equal(read(FILES / name, **options or {}).inputs[0][:, 0], right)


def test_a_switch_after_a_timestamp_may_be_a_feature_or_the_label(read):
    with pytest.raises(BadInput, match="'timestamp', 'temp', 'humid', 'door_open'"):
        read(FILES / "t_door.csv")
    right = np.loadtxt(FILES / "t_door.csv", np.float32, delimiter=",", skiprows=1)[:, 1:]
    for options in ({"label": "none"}, {"features": ("temp:door_open",)}):
        samples = read(FILES / "t_door.csv", **options)
        np.testing.assert_array_equal(samples.inputs[0][:, 0], right)
        assert samples.labels is None


def test_a_decimal_comma_is_not_read_as_a_label_and_a_value(read):
    with pytest.raises(BadInput, match="if the commas mark decimals"):
        read(FILES / "decimal_comma.csv", model((1, 1), classes=1))


def test_columns_go_to_the_inputs_that_they_are_named_after(read):
    graph = model((1, 1), (1, 2), names=["serving_default_heat:0", "gyro"])
    first, second = read("gyro_x,gyro_y,other,Heat (°C)\n1,2,3,4\n", graph).inputs
    assert (first.tolist(), second.tolist()) == ([[[4]]], [[[1, 2]]])
    with pytest.raises(BadInput, match="the headings do not say which columns go to the inputs"):
        read("gx,gy,heat\n1,2,4\n", graph)
    first, second = read("4,1,2\n", graph).inputs
    assert (first.tolist(), second.tolist()) == ([[[4]]], [[[1, 2]]])


def test_class_names_are_numbered_only_if_all_are_known(read):
    rows = "label,a,b,c\nwalk,1,2,3\nsit,4,5,6\n"
    samples = read(rows)
    assert samples.labels is None and "give --classes" in samples.notes[-1]
    samples = read(rows + "run,7,8,9\n")
    assert samples.labels.tolist() == [2, 1, 0] and samples.class_names == ("run", "sit", "walk")


def test_large_indices_are_read_exactly(read):
    assert read("16777217,5,6\n", model((1, 3), dtype=INT32)).inputs[0][0, 0, 0] == 16777217


def test_a_sensor_log_is_cut_into_windows(read):
    path, graph = FILES / "sensor_log.csv", model((1, 64, 4))
    samples = read(path, graph, window=64, hop=32, classes=("walk", "idle", "run"))
    rows = np.loadtxt(path, np.float32, delimiter=",", skiprows=1, usecols=(1, 2, 3, 4))
    right = [rows[start : start + 64] for start in range(0, 129, 32)]
    np.testing.assert_array_equal(samples.inputs[0][:, 0], right)
    assert samples.labels.tolist() == [1] * 5 and samples.names[1] == "sensor_log.csv, line 34"
    assert len(read(path, graph)) == 3


@pytest.mark.parametrize(
    ("shape", "right"),
    [
        ((1, 3, 2), [2, -2, 3, -3, 4, -4]),
        ((1, 6), [2, -2, 3, -3, 4, -4]),
        ((1, 2, 3), [2, 3, 4, -2, -3, -4]),
    ],
)
def test_windows_take_the_layout_of_the_input(read, shape, right):
    (found,) = read(log(7), model(shape), hop=2).inputs
    assert found.shape == (3, *shape) and found[1].ravel().tolist() == right


def test_rows_are_steps_only_if_the_shape_or_the_user_says_so(read):
    with pytest.raises(BadInput, match="if each row is one step of time, give --window 3"):
        read(log(6), model((1, 6)))
    assert len(read(log(6), model((1, 6)), window=3)) == 2
    assert read("1.5\n2\n3\n").inputs[0].tolist() == [[[1.5, 2, 3]]]


def test_a_window_has_the_label_of_most_of_its_rows(read):
    samples = read(log(7, labels=[0, 0, 0, 2, 2, 0, 0]), model((1, 4, 2)), hop=1)
    assert samples.labels.tolist() == [0, 2, 0, 0]


@pytest.mark.parametrize(
    "times",
    [
        [0, 1, 2, 3, 90, 91, 92, 93],
        [5, 6, 7, 8, 0, 1, 2, 3],
        [f"0{day}/03/2024 1:00:0{second}.5 PM" for day in (4, 5) for second in range(4)],
        [f"2024-05-01T10:0{minute}:0{second}Z" for minute in (0, 1) for second in range(4)],
    ],
)
def test_no_window_spans_a_gap_in_time(read, times):
    (found,) = read(log(8, times), model((1, 3, 2)), hop=1).inputs
    assert found[:, 0, 0, 0].tolist() == [0, 1, 4, 5]


def test_a_time_that_is_missing_is_named(read):
    with pytest.raises(BadInput, match=r"line 4, column 1 \(time\): 'n/a' is no time"):
        read(log(6, [0, 1, "n/a", 3, 4, 5]), model((1, 3, 2)))


def test_a_log_that_runs_backwards_is_refused(read):
    with pytest.raises(BadInput, match="the time runs backwards"):
        read(log(6, [9, 8, 7, 6, 5, 4]), model((1, 3, 2)), features=("a", "b"))


def test_a_folder_has_a_log_in_each_file_and_a_class_in_each_subfolder(read, tmp_path):
    for name, value in (("up/a.csv", 1), ("down/b.csv", 2), ("down/a.csv", 3)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("a,b\n" + f"{value},0.5\n" * 4)
    graph = model((1, 3, 2), classes=2)
    samples = read(tmp_path, graph)
    assert samples.inputs[0][:, 0, 0, 0].tolist() == [3, 2, 1]
    assert samples.labels.tolist() == [0, 0, 1] and samples.class_names == ("down", "up")
    (tmp_path / "up/a.csv").write_text("b,a\n" + "0.5,1\n" * 4)
    with pytest.raises(BadInput, match="has the features b, a, and another table has a, b"):
        read(tmp_path, graph)
    assert read(tmp_path, graph, features=("a", "b")).inputs[0][2, 0, 0, 0] == 1


@pytest.mark.parametrize("text", [log(6), "0,0,1,-1\n2,-2,3,-3\n4,-4,5,-5\n"])
def test_a_stream_has_a_step_or_a_hop_in_each_row(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    samples, whole = read_data(tmp_path / "a.csv").hops(model((1, 4, 2)), 1, 2)
    assert samples.inputs[0][1].tolist() == [[[2, -2], [3, -3]]] and whole.tolist() == [1, 2]


def test_a_table_needs_little_more_memory_than_its_values(read, tmp_path):
    (path := tmp_path / "large.csv").write_text((",".join(["-0.12345"] * 20) + "\n") * 20_000)
    tracemalloc.start()
    (values,) = read(path, model((1, 20))).inputs
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert values.shape == (20_000, 1, 20) and peak < 2 * values.nbytes


def test_the_limit_counts_the_values(read, monkeypatch):
    monkeypatch.setattr("nnmcu.data.samples.LARGEST_BYTES", 1000)
    assert len(read("1.000000,2.000000,3.000000\n" * 83)) == 83
    with pytest.raises(BadInput, match="take 1,008 bytes, and the limit is 1,000"):
        read("1,2,3\n" * 84)
