"""Text from users' files, made safe to show."""


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that none of them acts."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
