import pytest

from support.command import nnmcu

GENERATE = ("generate", "model.onnx", "--board", "stm32", "--out", "c")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_plain_output_is_only_the_library_and_is_the_same_each_time(folder):
    written = nnmcu(*GENERATE, "--json").json["files"]
    first, stamp = contents(folder), (folder / "c/model.c").stat().st_mtime_ns
    assert "c/model.h" in written and not any("main" in file for file in written)
    assert nnmcu(*GENERATE).status == 0
    assert contents(folder) == first and (folder / "c/model.c").stat().st_mtime_ns == stamp


@pytest.mark.parametrize("ours_before", [False, True])
def test_a_foreign_or_edited_file_stops_all_writing(folder, ours_before):
    (folder / "c").mkdir()
    if ours_before:
        nnmcu(*GENERATE)
    with (folder / "c/model.c").open("a") as file:
        file.write("/* mine */")
    before = contents(folder)
    done = nnmcu(*GENERATE, "--data", "data.npz")
    assert done.status == 2 and "model.c" in done.err and contents(folder) == before


def test_only_our_own_stale_files_are_removed(folder):
    nnmcu(*GENERATE, "--project", "cmake", "--data", "data.npz")
    nnmcu(*GENERATE, "--name", "other")
    (folder / "c/examples/main.c").write_text("edited")
    source = folder / "c/model.c"
    source.write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    assert nnmcu("generate", "model.onnx", "--portable", "--out", "c").status == 0
    left = {path.name for path in contents(folder / "c")}
    assert {"main.c", "other.c", "model.c"} <= left
    assert not left & {"model_kernels.S", "CMakeLists.txt", "model_selftest.c"}


def test_a_changed_ledger_removes_nothing_outside(folder):
    nnmcu(*GENERATE)
    (folder / "model.h").write_bytes((folder / "c/model.h").read_bytes())
    ledger = folder / "c/.model.nnmcu"
    ledger.write_text(ledger.read_text().replace("  model.h", "  ../model.h"))
    assert nnmcu(*GENERATE).status == 0 and (folder / "model.h").exists()


def test_a_link_that_leads_to_itself_is_refused(folder):
    (folder / "c").symlink_to("c")
    done = nnmcu(*GENERATE)
    assert done.status == 2 and "cannot write" in done.err
