"""The function that runs a model: a call for each step, within its recurrent loops."""

from contextlib import ExitStack

from nnmcu.emit.definitions import Definitions
from nnmcu.emit.header import comment, slots
from nnmcu.emit.layers import Layers
from nnmcu.isa.ctext import CText, c_type, plus, times
from nnmcu.kernels.kernel import Function
from nnmcu.plan.program import Call, Loop, LoopEnd, Place, Program


class RunWriter:
    def __init__(self, program: Program, definitions: Definitions, layers: Layers) -> None:
        self.program, self.definitions, self.layers = program, definitions, layers
        self.constant_bytes: dict[Call, int] = {}  # of those that no earlier call has defined
        self._trace = f"{definitions.name.upper()}_TRACE"
        self._indices: dict[Loop, str] = {}

    def body(self) -> CText:
        c, loops = CText(), list[ExitStack]()
        c("uint8_t *a = arena, *const s = state;", "(void)s;")
        self._move_ports(c, inputs=True)
        for step in self.program.steps:
            if isinstance(step, Loop):
                self._indices[step] = t = f"t{len(loops)}"
                forwards = f"for (int {t} = 0; {t} < {step.count}; {t}++)"
                backwards = f"for (int {t} = {step.count - 1}; {t} >= 0; {t}--)"
                loops.append(ExitStack())
                loops[-1].enter_context(c.block(backwards if step.reverse else forwards))
            elif isinstance(step, LoopEnd):
                loops.pop().close()
            elif isinstance(step, Call):
                c(f"{self._trace}({self.layers.number[step]}); /* {comment(step.name[-60:])} */")
                c(self._call(step), "NN_OPAQUE(a);")
        c(f"{self._trace}({self.layers.count});")
        self._move_ports(c, inputs=False)
        return c

    def _move_ports(self, c: CText, inputs: bool) -> None:
        for slot in slots(self.program):
            if slot.is_input == inputs:
                own = f"{self.definitions.name}_{slot.name}(a)"
                target, source = (own, slot.name) if inputs else (slot.name, own)
                c(f"nn_move({target}, {source}, {slot.place.nbytes});")

    def _call(self, call: Call) -> str:
        definitions, bytes_before = self.definitions, self.definitions.constant_bytes
        places = {f"in{n}": place for n, place in enumerate(call.reads)}
        f = Function(definitions.routine)
        _share_pointers(f, places)
        places |= {f"out{n}": place for n, place in enumerate(call.writes)}
        places |= {n: p for n, p in (("scratch", call.scratch), ("prepared", call.prepared)) if p}
        call.kernel.write(f)
        parameters, arguments, text = [], [], "\n".join(f.lines)
        for name, place in places.items():
            parameters.append(
                f"{'const ' * name.startswith('in')}{c_type(place.tensor.dtype)} *{name}"
            )
            arguments.append(self._pointer(place))
        for name, values in f.constants.items():
            parameters.append(f"const {c_type(values.dtype)} *{name}")
            arguments.append(definitions.constant(values))
        f(*(f"(void){name};" for name in [*places, *f.constants] if name not in text))
        reads, writes = (
            " ".join(str(list(p.tensor.shape)) for p in side) for side in (call.reads, call.writes)
        )
        remark = comment(f"{call.name[-80:]}: {reads} -> {writes}; {call.kernel.title}")
        function = definitions.function(parameters, f.lines, remark)
        self.constant_bytes[call] = definitions.constant_bytes - bytes_before
        return f"{function}({', '.join(arguments)});"

    def _pointer(self, place: Place) -> str:
        moved = [times(self._indices[loop], stride) for loop, stride in place.moves]
        if place.buffer.data is not None:
            start = f"(const uint8_t *){self.definitions.constant(place.buffer.data)}"
            return f"(const void *)({plus(start, *moved, place.offset)})"
        memory = "a" if place.buffer.memory == "arena" else "s"
        return f"(void *)({plus(memory, *moved, self.program.address(place))})"


def _share_pointers(f: Function, inputs: dict[str, Place]) -> None:
    """Inputs that are parts of one tensor need one parameter, and so one register, between them."""
    firsts: dict[object, str] = {}
    for name, place in list(inputs.items()):
        dtype = place.tensor.dtype
        first = firsts.setdefault((place.buffer, place.moves, dtype), name)
        if first != name:
            start = plus(first, (place.offset - inputs[first].offset) // dtype.itemsize)
            f(f"const {c_type(dtype)} *const {name} = {start};")
            del inputs[name]
