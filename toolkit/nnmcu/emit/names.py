"""The name that starts a model's files and symbols."""

import re

from nnmcu.errors import BadInput

# With the model's folder on the include path, NAME.h would be found in place of one of these.
# They are the standard's headers, and those that glibc's, musl's and newlib's include in turn.
_SYSTEM_HEADERS = """
    assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign
    stdarg stdatomic stdbit stdbool stdckdint stddef stdint stdio stdlib stdnoreturn string tgmath
    threads time uchar wchar wctype
    alloca byteswap endian fcntl features ieeefp malloc newlib picolibc pthread reent sched strings
    syslimits unistd xlocale arm_acle arm_mve arm_neon arduino
"""


def check_name(name: str) -> None:
    """Raises BadInput unless C with this name builds in a user's project."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise BadInput(f"{name!r} cannot start C names", "use a letter, then letters, digits or _")
    if name.lower() in _SYSTEM_HEADERS.split():  # some file systems ignore case
        raise BadInput(
            f"{name}.h would hide the C library's header of that name",
            f"choose another name, such as {name}_model",
        )
