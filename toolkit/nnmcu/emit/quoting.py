"""Users' text in C, where it must stay text whatever it holds."""

import re

_LONGEST_COMMENT = 200


def comment(text: str) -> str:
    """The text, less anything that could end a comment or continue its line."""
    return re.sub(r"[^A-Za-z0-9 _.,:;/()\[\]<>=+'-]", "_", text)[:_LONGEST_COMMENT]


def string_literal(text: str) -> str:
    """A literal of the text's UTF-8 bytes. Octal escapes end by themselves, unlike hex ones."""
    plain = set(range(0x20, 0x7F)) - set(b'"\\?')  # two question marks may start a trigraph
    data = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in data) + '"'
