"""Changes several files of a folder together, so that all of them change or none does.

No file system renames several files in one step, and the folder cannot be swapped as a whole,
since it holds the user's files too. So the change is made by a process of its own, which finishes
even if nnmcu is interrupted or killed. That process runs this file, without the rest of nnmcu.

Should the machine itself stop, the old files have all left before the first new one arrives. What
is left then does not build, and the next run completes it.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

Changes = dict[str, str | None]  # each file's new text, or None if it is to be removed


def swap_files(folder: Path, changes: Changes) -> None:
    """Raises OSError if a step fails, and the folder is then as it was.

    The first file is the last to leave and the first to arrive.
    """
    command = [sys.executable, "-I", "-S", __file__]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
    ) as process:
        failure, _ = process.communicate(json.dumps([str(folder), changes]).encode())
    if failure:
        raise OSError(*json.loads(failure))
    if process.returncode:  # it was that process which was killed
        _swap(folder, changes)


def _swap(folder: Path, changes: Changes) -> None:
    with contextlib.ExitStack() as undo:

        def make_folder(path: Path) -> None:
            if not path.is_dir():
                make_folder(path.parent)
                path.mkdir()
                undo.callback(path.rmdir)

        def move(source: Path, target: Path) -> None:
            source.replace(target)
            undo.callback(target.replace, source)

        make_folder(folder)
        # Drafts have no suffix, so that no build takes one for a source file.
        drafts = Path(tempfile.mkdtemp(prefix=".nnmcu-", dir=folder))
        undo.callback(shutil.rmtree, drafts)
        leaving, arriving = [], []
        for number, (file, text) in enumerate(changes.items()):
            path, draft = Path(os.path.realpath(folder / file)), drafts / f"new{number}"
            if path.is_file():
                leaving.append((path, drafts / f"old{number}"))
            if text is not None:
                make_folder(path.parent)
                draft.write_bytes(text.encode())
                if path.is_file():
                    shutil.copymode(path, draft)
                arriving.append((draft, path))
        for source, target in [*reversed(leaving), *arriving]:
            move(source, target)
        undo.pop_all()
    shutil.rmtree(drafts, ignore_errors=True)


if __name__ == "__main__":
    place, wanted = json.loads(sys.stdin.buffer.read())  # a request cut short changes nothing
    try:
        _swap(Path(place), wanted)
    except OSError as error:
        sys.stdout.write(json.dumps([error.errno, error.strerror]))
