"""Giving each of a file's layers a name of its own, by which reports and options can know it."""

from collections import Counter


class LayerNames:
    """The first layer to ask for a name keeps it. Later ones become `name#2` and so on."""

    def __init__(self) -> None:
        self._given: dict[object, str] = {}
        self._asked: Counter[str] = Counter()
        self._taken: set[str] = set()

    def of(self, layer: object, *wishes: str) -> str:
        """`layer` is any key that tells it from the others. It gets the first wish that is not
        blank, and the same name whenever it is translated again, as in a loop."""
        if layer not in self._given:
            wish = name = next((each for each in wishes if each.strip()), "layer")
            while name in self._taken:
                self._asked[wish] += 1
                name = f"{wish}#{self._asked[wish] + 1}"
            self._taken.add(name)
            self._given[layer] = name
        return self._given[layer]
