"""The files that a model file refers to, and that are read along with it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnmcu.importers.limits import MAX_FILE_BYTES


def companion_files(path: Path) -> set[Path]:
    """An ONNX model's external weights. Any other file, sound or not, has none."""
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    def locations(message: Any) -> Iterator[str]:
        if isinstance(message, onnx.TensorProto):
            yield from (entry.value for entry in message.external_data if entry.key == "location")
            return
        for descriptor, value in message.ListFields():
            if descriptor.message_type is not None:
                for inner in [value] if hasattr(value, "ListFields") else value:
                    yield from locations(inner)

    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        return set()
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except (DecodeError, OSError):
        return set()
    return {path.parent / location for location in locations(model) if isinstance(location, str)}
