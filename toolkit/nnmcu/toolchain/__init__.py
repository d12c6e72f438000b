"""From a generated library to a firmware image for a board."""

from nnmcu.toolchain.firmware import build
from nnmcu.toolchain.image import Image

__all__ = ["Image", "build"]
