"""The rules of the verdict, on outputs that are made up to lie on either side of each."""

import numpy as np
import pytest

from nnmcu.report.closeness import Evidence, Limits, Output, examine

RNG = np.random.default_rng(0)


def output(device, floats, likely=False, name="y"):
    device, floats = (np.asarray(each).reshape(len(each), -1) for each in (device, floats))
    return Output(name, device, floats, np.broadcast_to(likely, floats.shape[1:]))


def findings(*outputs, labels=None, given=None, names=(), **limits):
    count = len(outputs[0].floats)
    given = np.zeros((count, 99)) if given is None else given
    files = [f"{n}.wav" for n in range(count)]
    labels = None if labels is None else np.asarray(labels)
    evidence = Evidence(outputs, given, labels, files, names, np.zeros(count, bool))
    return examine(evidence, Limits(**limits))


def close_calls(labels, lost, classes=4):
    """Logits that are right in float. The device errs slightly, and loses the first samples."""
    rows, floats = np.arange(len(labels)), np.zeros((len(labels), classes))
    floats[rows, labels], floats[rows, (labels + 1) % classes] = 5.01, 5
    device = floats.copy()
    device[rows[:lost], labels[:lost]] = 4.99
    return output(device, floats)


@pytest.mark.parametrize(
    ("samples", "lost", "passed"), [(1000, 20, 1), (1000, 21, 0), (24, 2, 1), (24, 3, 0)]
)
def test_accuracy_may_fall_by_two_points_or_by_luck(samples, lost, passed):
    labels = np.arange(samples) % 4
    assert findings(close_calls(labels, lost), labels=labels).closeness.passed == passed


def test_a_larger_drop_can_be_allowed():
    labels = np.arange(1000) % 4
    assert findings(close_calls(labels, 50), labels=labels, max_accuracy_drop=5).closeness.passed


@pytest.mark.parametrize(("rare", "lost", "passed"), [(50, 5, 1), (50, 6, 0), (2, 1, 1), (2, 2, 0)])
def test_no_class_may_lose_a_tenth_of_its_recall(rare, lost, passed):
    labels = np.array([3] * rare + [0, 1, 2] * 300)
    check = findings(
        close_calls(labels, lost), labels=labels, names=["a", "b", "c", "crack"]
    ).closeness
    assert check.passed == passed and (passed or "class crack" in check.detail)


def test_without_labels_the_sure_classes_of_float_must_stay():
    floats = np.array([0.9] * 4 + [0.001] * 96 + [0.99] * 4)
    device = np.where(floats == 0.9, 0.45, floats)
    check = findings(output(device, floats, likely=True), min_sqnr_db=5).closeness
    assert (
        not check.passed and "float gives class 1 to 8 samples, and the device to 4" in check.detail
    )


@pytest.mark.parametrize("kind", ["shuffled", "one answer", "from one"])
def test_labels_that_float_does_not_predict_fail_the_data(kind):
    labels = np.arange(200) % 4
    scores = close_calls(0 * labels if kind == "one answer" else labels, 0)
    labels = {"shuffled": RNG.permutation(labels), "from one": labels + 1}.get(kind, labels)
    found = findings(scores, labels=labels)
    assert found.closeness.passed and not found.data.passed
    assert ("number them from 0" if kind == "from one" else "chance") in found.data.detail


@pytest.mark.parametrize(
    ("labels", "decided"),
    [
        ([0, 1, 2], [0, 1, 2]),
        ([2] * 50, [2] * 50),
        ([0] * 499 + [1], [0] * 500),
        ([0] * 495 + [1] * 5, [0] * 395 + [1] * 105),
    ],
    ids=["few", "one class", "one fault missed", "many false alarms"],
)
def test_a_model_that_may_be_right_is_not_taken_for_chance(labels, decided):
    assert findings(close_calls(np.array(decided), 0), labels=labels).data is None


def test_labels_are_not_held_against_an_embedding():
    values = RNG.normal(size=(200, 32))
    found = findings(output(values, values), labels=np.arange(200) % 3)
    assert found.data is None and found.scores[0].accuracy is None


@pytest.mark.parametrize("kind", ["score", "autoencoder"])
def test_a_detector_is_judged_at_the_threshold_that_suits_float(kind):
    labels = np.array([0] * 90 + [1] * 10)
    given = RNG.normal(size=(100, 8))
    floats = 3 + labels + RNG.random(100) / 2
    if kind == "autoencoder":
        floats = given + 0.01 + 0.3 * labels[:, None]
    (score,) = findings(output(floats, floats), labels=labels, given=given).scores
    assert score.accuracy == 1 and score.threshold > 0
    (curve,) = score.tradeoffs
    assert curve.false_accepts[-1] == curve.false_rejects[0] == 0 < curve.false_rejects[-1]


def test_labels_go_to_the_output_that_predicts_them():
    sigmoid = output([0.1, 0.9, 0.49, 0.2], [0.1, 0.9, 0.8, 0.2], likely=True)
    label = output([0, 0, 1, 1], [0, 1, 1, 1])
    steady = output(np.ones((4, 3)), np.ones((4, 3)))
    scores = findings(steady, sigmoid, label, labels=[0, 1, 1, 0], names=["off", "on"]).scores
    assert [each.accuracy for each in scores] == [None, 0.75, None]
    assert (scores[1].confusion, scores[1].class_names) == ([[2, 0], [1, 1]], ("off", "on"))
    assert [tuple(vars(each).values()) for each in scores[1].disagreements] == [
        ("2.wav", "on", "on", "off")
    ]
    assert findings(steady).closeness.passed and not findings(steady, label).closeness.passed


def test_false_accepts_and_rejects_follow_the_threshold():
    floats, device = [0.12, 0.32, 0.62, 0.92], [0.12, 0.42, 0.52, 0.92]
    (curve,) = (
        findings(output(device, floats, likely=True), labels=[0, 0, 1, 1]).scores[0].tradeoffs
    )
    low, high = map(curve.thresholds.index, (0.35, 0.55))
    assert (curve.false_accepts[low], curve.float_false_accepts[low]) == (0.5, 0)
    assert (curve.false_rejects[high], curve.float_false_rejects[high]) == (0.5, 0)


def test_an_output_does_not_hide_behind_another_of_its_name():
    ones = np.ones(4)
    assert not findings(output(2 * ones, ones), output(ones, ones)).closeness.passed


@pytest.mark.parametrize("kind", ["softmax", "shares", "sigmoid", "beside a speed", "idle unit"])
def test_what_is_always_near_zero_is_no_failure(kind):
    p, faint = RNG.random(100), RNG.random(100) / 1e4
    floats, likely = {
        "softmax": ([p, 1 - p, faint], True),
        "shares": ([p, 1 - p, faint], False),
        "sigmoid": ([faint], True),
        "beside a speed": ([100 * p, faint], [False, True]),
        "idle unit": ([*[p] * 12, faint * (p > 0.9)], False),
    }[kind]
    floats = np.stack(floats, 1)
    assert findings(output(np.round(floats * 256) / 256, floats, likely)).closeness.passed


@pytest.mark.parametrize("likely", [False, [False, True]])
def test_a_small_quantity_is_judged_by_itself(likely):
    floats = RNG.random((100, 2)) * [3000, 1]
    check = findings(output(np.round(floats * 2) / 2, floats, likely)).closeness
    assert not check.passed and "column 1" in check.detail


def test_a_small_quantity_beside_logits_is_excused_by_labels_that_they_predict():
    labels = np.arange(100) % 3
    floats = 5 * np.eye(4)[labels] + RNG.normal(size=(100, 4)) / 100
    assert findings(output(np.round(floats * 16) / 16, floats), labels=labels).closeness.passed


def test_an_outlier_detector_answers_minus_one_for_a_fault():
    labels = np.array([0] * 90 + [1] * 10)
    answers, scores = 1 - 2 * labels, 0.1 - 0.2 * labels
    found = findings(output(answers, answers), output(scores, scores), labels=labels)
    assert found.data is None and found.scores[0].accuracy == 1


def test_a_coordinate_that_lies_near_zero_is_no_quantity_of_its_own():
    floats = np.array([*np.linspace(-1, -0.3, 15), 0.01]) + RNG.normal(size=(100, 16)) / 100
    assert findings(output(np.round(floats * 64) / 64, floats)).closeness.passed


def test_a_temperature_beside_a_pressure_is_judged_although_they_vary_alike():
    floats = np.array([101_325, 20]) + 5 * RNG.normal(size=(100, 2))
    assert "column 1" in findings(output(np.round(floats / 16) * 16, floats)).closeness.detail
