"""Helium's alignment rule, which silicon enforces and QEMU does not."""

import re
from dataclasses import replace

_ACCESS = re.compile(r"(?:^|; |\s)v(?:ldr|str)([hw])t?\.\w+ q\d, \[(?!sp)(\w+)")


def with_alignment_checks(library):
    """The library with a trap before each vector access whose base is not aligned to its values.

    The offsets in an instruction are always aligned. The check changes no flag and no register.
    """

    def checked(line):
        if not (access := _ACCESS.search(line)):
            return line
        mask = {"h": 1, "w": 3}[access[1]]
        check = f"push {{r0}}; and r0, {access[2]}, #{mask}; cbz r0, . + 4; udf #0; pop {{r0}}"
        return f"    {check}\n{line}"

    files = {
        name: "\n".join(map(checked, text.split("\n"))) if name.endswith(".S") else text
        for name, text in library.files.items()
    }
    return replace(library, files=files)
