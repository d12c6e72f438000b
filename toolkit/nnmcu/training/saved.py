"""Trained weights as the bytes that the generated C saves and loads. docs/training.md has the
format, and kernels/saved.h the other end."""

import struct
import zlib

from nnmcu.training.step import TrainingGraphs

_HEADER = struct.Struct("<4sI8sI")  # the magic word, the version, the identity, the count
_MAGIC, _VERSION, _CRC_BYTES = b"NNMW", 1, 4


def saved_header(graphs: TrainingGraphs) -> bytes:
    return _HEADER.pack(_MAGIC, _VERSION, graphs.identity, graphs.parameter_count)


def saved_bytes(graphs: TrainingGraphs) -> int:
    return _HEADER.size + 4 * graphs.parameter_count + _CRC_BYTES


def saved_weights(graphs: TrainingGraphs, state: bytes) -> bytes:
    """From the device's state, which starts with the parameters."""
    body = saved_header(graphs) + state[: 4 * graphs.parameter_count]
    return body + zlib.crc32(body).to_bytes(_CRC_BYTES, "little")
