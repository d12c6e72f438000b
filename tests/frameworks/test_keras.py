import io
import json
import zipfile

import h5py
import numpy as np
import pytest

from frameworks.running import on_host
from nnmcu.errors import BadInput, UnsupportedModel
from nnmcu.importers import load_model
from nnmcu.importers.keras import files, hdf5


def layer(kind, name=None, **options):
    config = {"name": name or kind.lower(), "trainable": True, **options}
    return {"module": "keras.layers", "class_name": kind, "config": config}


def sequential(*layers):
    return layer("Sequential", layers=list(layers))


def save(folder, shape, *layers, weights=None, version="3.16.0"):
    """A `.keras` file. Each of `weights` is an array, or anything else that h5py can store."""
    stored = io.BytesIO()
    with h5py.File(stored, "w") as root:
        root.update({f"layers/{path}": value for path, value in (weights or {}).items()})
    model = sequential(layer("InputLayer", "x", batch_shape=shape), *layers)
    with zipfile.ZipFile(folder / "model.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", json.dumps(model))
        archive.writestr("metadata.json", json.dumps({"keras_version": version}))
        archive.writestr("model.weights.h5", stored.getvalue())
    return folder / "model.keras"


def run(path, *values):
    return on_host(load_model(path), [np.array(values, np.float32)])[0].ravel()


def dense(name=None):
    return layer("Dense", name, units=1, use_bias=False)


@pytest.mark.parametrize(("version", "slope"), [("2.15.0", 0.2), ("3.0.0", 1 / 6)])
def test_the_slope_of_hard_sigmoid_depends_on_the_version(tmp_path, version, slope):
    path = save(
        tmp_path, [None, 1], layer("Activation", activation="hard_sigmoid"), version=version
    )
    assert run(path, 1) == pytest.approx(0.5 + slope)


def test_weights_go_by_class_and_order_not_by_name(tmp_path):
    weights = {"dense/vars/0": [[-2.0]], "dense_1/vars/0": [[3.0]]}
    path = save(
        tmp_path, [None, 1], dense("dense_1"), layer("ReLU"), dense("dense"), weights=weights
    )
    assert run(path, -1) == 6


def test_a_stateful_layer_carries_its_state_and_a_recorded_batch_is_left_open(tmp_path):
    adder = layer("SimpleRNN", units=1, activation="linear", use_bias=False, stateful=True)
    weights = {f"simple_rnn/cell/vars/{index}": [[1.0]] for index in (0, 1)}
    path = save(tmp_path, [32, 2, 1], adder, weights=weights)
    assert run(path, [1, 2], [3, 4], [5, 6]).tolist() == [3, 10, 21]


def test_an_open_length_is_asked_for(tmp_path):
    path = save(tmp_path, [None, None, 3], layer("GlobalAveragePooling1D"))
    with pytest.raises(UnsupportedModel, match="--input-shape"):
        load_model(path)
    assert load_model(path, input_shapes=[(9, 3)]).inputs[0].tensor.shape == (1, 9, 3)


def test_all_that_is_unsupported_is_named_at_once(tmp_path):
    path = save(
        tmp_path,
        [None, 4],
        layer(
            "Lambda", "doubler", function={"class_name": "__lambda__", "config": {"code": "4w=="}}
        ),
        layer("Flatten", "flat", novelty=2),
        {**dense("impostor"), "module": "my_layers"},
        layer("TimeDistributed", layer=layer("Conv3D", "volume")),
    )
    with pytest.raises(UnsupportedModel) as refusal:
        load_model(path)
    words = "doubler novelty=2 my_layers.Dense volume"
    for word in words.split():
        assert word in str(refusal.value)


@pytest.mark.parametrize(("version", "total"), [("2.15.0", 4), ("3.15.0", 4), ("3.16.0", 5)])
def test_whether_a_loop_hands_its_mask_on_depends_on_the_version(tmp_path, version, total):
    adder = {"units": 1, "activation": "linear", "use_bias": False}
    layers = [layer("SimpleRNN", f"{n}", return_sequences=not n, **adder) for n in (0, 1)]
    weights = {f"simple_rnn{n}/cell/vars/{i}": [[1.0]] for n in ("", "_1") for i in (0, 1)}
    path = save(tmp_path, [None, 3, 1], layer("Masking"), *layers, weights=weights, version=version)
    assert run(path, [1, 0, 2]) == total


def test_a_layer_that_might_use_a_mask_is_refused_one(tmp_path):
    path = save(tmp_path, [None, 3, 2], layer("Masking"), layer("Softmax", "shares"))
    with pytest.raises(UnsupportedModel, match=r"(?s)shares.*without masking"):
        load_model(path)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({}, "lacks its weights"),
        ({"dense/vars/0": [[1.0, 2.0]]}, r"found float64 \(1, 2\)"),
        ({"dense/vars/0": [[np.nan]]}, "NaN"),
        ({"dense/vars/0": [[1.0]], "dense/vars/1": [1.0]}, "more weights"),
    ],
)
def test_weights_that_do_not_suit_the_layer(tmp_path, weights, cause):
    with pytest.raises(UnsupportedModel, match=f"{cause}.*head"):
        load_model(save(tmp_path, [None, 1], dense("head"), weights=weights))


def test_a_link_to_another_file_is_not_followed(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["kernel"] = [[1.0]]
    weights = {"dense/vars/0": h5py.ExternalLink(str(tmp_path / "other.h5"), "kernel")}
    with pytest.raises(UnsupportedModel, match="lacks its weights"):
        load_model(save(tmp_path, [None, 1], dense(), weights=weights))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": (1,), "external": "other.bin"}, "another file"),
        ({"shape": (1 << 40,), "chunks": (8,)}, "the limit"),
        ({"shape": (1,)}, "at most its weights"),
    ],
)
def test_hdf5_files_that_hold_no_whole_model(tmp_path, options, cause):
    with h5py.File(tmp_path / "model.h5", "w") as root:
        root.create_dataset("kernel", dtype="f4", **options)
    with pytest.raises(BadInput, match=cause):
        load_model(tmp_path / "model.h5")


def test_an_archive_that_unpacks_beyond_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 50_000)
    path = save(tmp_path, [None, 1], weights={"dense/vars/0": np.zeros(10_000)})
    with pytest.raises(UnsupportedModel, match="unpacked size"):
        load_model(path)


def test_models_nested_beyond_the_limit(tmp_path):
    inner = layer("ReLU")
    for _ in range(20):
        inner = sequential(inner)
    with pytest.raises(UnsupportedModel, match="nesting"):
        load_model(save(tmp_path, [None, 1], inner))


@pytest.mark.parametrize("name", ["keras3_embedding.keras", "keras2_embedding.h5"])
def test_a_file_cut_short_is_refused(exported, tmp_path, name):
    (tmp_path / name).write_bytes((exported / name).read_bytes()[:5000])
    with pytest.raises(BadInput, match="damaged or incomplete"):
        load_model(tmp_path / name)


def test_a_file_that_hangs_the_hdf5_library_is_given_up(exported, tmp_path, monkeypatch):
    """An empty object in a global heap makes the library's walk of that heap stand still."""
    data = bytearray((exported / "keras2_embedding.h5").read_bytes())
    first = data.index(b"GCOL") + 16
    data[first : first + 16] = bytes(16)
    (tmp_path / "model.h5").write_bytes(data)
    monkeypatch.setattr(hdf5, "SECONDS", 1)
    with pytest.raises(BadInput, match="damaged"):
        load_model(tmp_path / "model.h5")


@pytest.mark.parametrize(
    ("module", "kind", "hint"),
    [
        ("keras.layers", "Conv3D", "rewrite that part"),
        ("mine", "Fancy", "if it holds only the operators"),
        ("qkeras.qlayers", "QDense", "TFLiteConverter.from_keras_model"),
        ("keras.layers", "PruneLowMagnitude", "strip_pruning"),
    ],
)
def test_a_hint_names_another_format_only_if_that_would_help(tmp_path, module, kind, hint):
    with pytest.raises(UnsupportedModel) as refusal:
        load_model(save(tmp_path, [None, 1], layer(kind) | {"module": module}))
    assert hint in refusal.value.hint
    assert ("TFLite" in refusal.value.hint) == (kind in ("Fancy", "QDense"))


def test_layers_of_nested_models_that_share_a_name_are_told_apart(tmp_path):
    path = save(tmp_path, [None, 1], layer("ReLU", "act"), sequential(layer("ELU", "act")))
    assert [node.name for node in load_model(path).nodes] == ["act", "act#2"]
