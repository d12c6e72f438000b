"""A table of a format's operators, in which a function's parameters are the options it knows.

An option that is not a parameter is never dropped in silence: it must be unset, or have the value
that the function assumes. TFLite's operators share groups of options, such as a window's, so their
functions ask the call for each one, and the same rule holds for those that were never asked for.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

ANY = object()  # assumed of an option that has no effect on inference
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    """The function that translates an operator, and the options that a file may give it."""

    build: Callable[..., Any]  # takes the importer's context, the inputs, then the options
    parameters: frozenset[str]
    assumed: Mapping[str, Any]

    @staticmethod
    def of(build: Callable[..., Any], assumed: Mapping[str, Any]) -> "Operator":
        return Operator(build, frozenset([*inspect.signature(build).parameters][1:]), assumed)

    def objections(self, options: Mapping[str, Any]) -> list[str]:
        return [
            f"{name}={value!r:.40} is not supported"
            for name, value in options.items()
            if name not in self.parameters
            and value is not None
            and self.assumed.get(name) is not ANY
            and repr(value) != repr(self.assumed.get(name))
        ]

    def __call__(self, context: Any, inputs: list[Any], options: Mapping[str, Any]) -> Any:
        wanted = {name: value for name, value in options.items() if name in self.parameters}
        return self.build(context, *inputs, **wanted)


class Operators(dict[str, Operator]):
    """A format's operators, by the names that its files give them."""

    def define(self, names: str, /, **assumed: Any) -> Callable[[Function], Function]:
        """A decorator that enters a function under each of these space-separated names."""

        def enter(build: Function) -> Function:
            self.update(dict.fromkeys(names.split(), Operator.of(build, assumed)))
            return build

        return enter
