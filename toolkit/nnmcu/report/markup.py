"""HTML and SVG as element trees, in which text can only ever be text."""

from xml.etree.ElementTree import Element

from nnmcu.text import printable


def tag(name: str, /, *children: Element | str, **attributes: str | float) -> Element:
    """An element. Write `class_` for `class`, and `text_anchor` for `text-anchor`."""
    element = Element(name)
    for key, value in attributes.items():
        text = printable(value) if isinstance(value, str) else f"{value:.5g}"
        element.set(key.rstrip("_").replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        else:
            element.text = (element.text or "") + printable(child)
    return element
