"""Raw .bin files, one for each sample. Their size gives the type of their values."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnmcu.data.samples import Samples, check_size, checked_samples
from nnmcu.errors import BadInput
from nnmcu.ir.graph import FLOAT32, Graph


@dataclass(frozen=True)
class RawFiles:
    """Each holds every input in turn, little-endian: in the inputs' own types, or as float32."""

    path: Path
    contents: dict[Path, bytes]
    sample_shapes = None

    def samples(self, graph: Graph) -> Samples:
        tensors = [port.tensor for port in graph.inputs]
        layouts = [
            np.dtype(
                [("", (dtype or each.dtype).newbyteorder("<"), each.shape) for each in tensors]
            )
            for dtype in (FLOAT32, None)
        ]
        by_size = {layout.itemsize: layout for layout in layouts}
        layout = by_size.get(len(next(iter(self.contents.values()))), layouts[-1])
        for file, content in self.contents.items():
            if len(content) != layout.itemsize:
                types = " and ".join(f"{each.size} {each.dtype}" for each in tensors)
                raise BadInput(
                    f"{file} has {len(content)} bytes, but one sample has {layout.itemsize}",
                    hint=f"each file holds {types} values; save any other type as .npy",
                )
        records = np.frombuffer(b"".join(self.contents.values()), layout)
        folders = ["/".join(file.relative_to(self.path).parts[:-1]) for file in self.contents]
        labelled = all(re.fullmatch(r"[0-9]{1,9}", folder) for folder in folders)
        labels = np.array(folders, np.int64) if labelled else None
        return checked_samples(self.path, graph, [records[n] for n in layout.names or ()], labels)


def read_raw(path: Path) -> RawFiles:
    """A file, or a folder's files, with `2.bin` before `10.bin`. Subfolders may name classes."""
    found = path.rglob("[!.]*.[bB][iI][nN]") if path.is_dir() else [path]
    files = sorted(found, key=_counting_order)
    if not files:
        raise BadInput(f"{path} holds no .bin files", hint="save one raw file for each sample")
    check_size(path, sum(file.stat().st_size for file in files))
    return RawFiles(path, {file: file.read_bytes() for file in files})


def _counting_order(file: Path) -> tuple[str, Path]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(file)), file
