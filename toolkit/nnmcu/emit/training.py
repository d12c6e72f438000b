"""The functions that a trainable model has beside inference, and their part of the header."""

import hashlib

import numpy as np

from nnmcu.ctext import CText, c_float, c_type, plus
from nnmcu.emit.definitions import Definitions
from nnmcu.emit.layers import layer_rows
from nnmcu.emit.library import Layer
from nnmcu.emit.quoting import comment
from nnmcu.emit.reset import reset_body
from nnmcu.emit.run import RunWriter
from nnmcu.plan.program import Program, View
from nnmcu.plan.training import MARK_BYTES, TrainingPlan
from nnmcu.training.saved import saved_bytes, saved_header

_BASES = ["uint8_t *arena_base", "uint8_t *state_base"]
_LOSSES = {"mse": "mean squared error", "crossentropy": "cross-entropy"}
_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam"}


def _ports(plan: TrainingPlan) -> dict[str, View]:
    """What `NAME_train` takes, by the names of its parameters."""
    names = [f"input{n}" for n in range(len(plan.inference.inputs))]
    names += [f"target{n}" for n in range(len(plan.graphs.targets))]
    return dict(zip(names, plan.accumulate.inputs, strict=True))


def _signatures(plan: TrainingPlan, name: str) -> dict[str, str]:
    ports = ", ".join(f"const {c_type(v.tensor.dtype)} *{n}" for n, v in _ports(plan).items())
    return {
        "train": f"float {name}_train(void *arena, void *state, {ports}, float learning_rate)",
        "finish": f"int {name}_finish_batch(void *arena, void *state, float learning_rate)",
        "restore": f"void {name}_restore_weights(void *state)",
        "save": f"void {name}_save_weights(const void *state, void *saved)",
        "load": f"int {name}_load_weights(void *state, const void *saved, uint32_t bytes)",
    }


def training_declarations(plan: TrainingPlan, name: str) -> str:
    graphs, macro, signatures = plan.graphs, name.upper(), _signatures(plan, name)
    training = graphs.training
    assert training.loss
    targets = "\n".join(
        f"#define {macro}_TARGET{n}_SIZE {port.tensor.size} /* for {comment(port.name)} */"
        for n, port in enumerate(graphs.targets)
    )
    method = f"{_OPTIMIZERS[training.optimizer]} on {_LOSSES[training.loss]}"
    return f"""
/* Training, by {method}. The trained weights lie in the state.
 * The first {name}_reset gives them the file's values, and later ones keep them. */
#define {macro}_TRAINED_WEIGHTS {graphs.parameter_count}
#define {macro}_BATCH_SIZE {training.batch_size}
#define {macro}_LEARNING_RATE {c_float(training.rate)}
{targets}

/* Learns from one sample, and returns its loss. A class's target is 1 at its number, and else 0.
 * The last sample of each batch moves the weights. If a loss or a gradient of the batch was not
 * finite, that call leaves them as they were, and returns NaN.
 * Targets must lie outside the arena, and so must the inputs of a model that has several. */
{signatures["train"]};

/* Ends a batch that is not full. Returns 0 if it was dropped as not finite, and otherwise 1. */
{signatures["finish"]};

/* Goes back to the weights of the model's file. Like loading, it starts the optimiser afresh. */
{signatures["restore"]};

/* Writes the trained weights, with a format version, the model's identity and a checksum. */
#define {macro}_SAVED_BYTES {saved_bytes(graphs)}
{signatures["save"]};

/* Returns one of these. Unless it is {macro}_LOADED, the state stays as it was. */
#define {macro}_LOADED 0
#define {macro}_NOT_WEIGHTS 1 /* such as erased flash */
#define {macro}_OTHER_VERSION 2
#define {macro}_OTHER_MODEL 3 /* another file, or other layers of it */
#define {macro}_DAMAGED 4     /* or cut short */
{signatures["load"]};
"""


class TrainingWriter:
    """Writes the bodies of those functions. `rows` then has the layers that they add."""

    def __init__(self, plan: TrainingPlan, definitions: Definitions) -> None:
        self.plan, self.definitions, self.name = plan, definitions, definitions.name
        self.rows: tuple[Layer, ...] = ()
        self._weight_bytes = 4 * plan.graphs.parameter_count
        self._optimizer = plan.state_span(plan.graphs.optimizer_states)
        assert self._optimizer.start == self._weight_bytes
        # Another optimiser or another model gives another mark, so its state is not taken over.
        layout = plan.graphs.identity, plan.graphs.training.optimizer, plan.inference.state_bytes
        mark = np.frombuffer(hashlib.sha256(repr(layout).encode()).digest()[:MARK_BYTES], np.uint8)
        self._mark = definitions.constant(mark, "mark", "Ends a state that holds weights")
        self._mark_place = plus("(uint8_t *)state", plan.inference.state_bytes - MARK_BYTES)

    def reset(self) -> CText:
        program = self.plan.inference
        own = range(self.plan.graphs.optimizer_states.stop, len(program.states))
        c = reset_body(program, self.definitions, own)
        with c.block(f"if (!nn_saved_equal({self._mark_place}, {self._mark}, {MARK_BYTES}))"):
            c(f"{self.name}_restore_weights(state);")
        return c

    def functions(self, layer_count: int) -> dict[str, CText]:
        """By signature."""
        header = np.frombuffer(saved_header(self.plan.graphs), np.uint8)
        symbol = self.definitions.constant(header, "saved_header", "How saved weights start")
        bodies = {
            "train": self._train(layer_count),
            "finish": self._finish(layer_count),
            "restore": self._restore(),
            "save": self._save(symbol),
            "load": self._load(symbol),
        }
        return {text: bodies[key] for key, text in _signatures(self.plan, self.name).items()}

    def _entry(self, program: Program, stem: str, remark: str, layer_count: int) -> str:
        """Defines a function that runs the program, and returns a call of it."""
        first_layer = len(self.plan.inference.layer_numbers()) + len(self.rows)
        writer = RunWriter(program, self.definitions, first_layer)
        lines = writer.steps(layer_count).lines
        self.rows += layer_rows(program, writer.constant_bytes)
        return f"{self.definitions.function(stem, _BASES, lines, remark)}(arena, state);"

    def _read(self, c: CText, name: str, program: Program, view: View) -> None:
        start = plus(f"(uint8_t *){view.buffer.memory}", program.address(view))
        c(f"float {name};", f"nn_move(&{name}, {start}, sizeof {name});")

    def _read_samples(self, c: CText) -> None:
        program = self.plan.inference
        self._read(c, "samples", program, program.states[self.plan.graphs.batch_states[0]][0])

    def _train(self, layer_count: int) -> CText:
        c, program = CText(), self.plan.accumulate
        for number, (name, view) in enumerate(_ports(self.plan).items()):
            if number or len(self.plan.inference.inputs) > 1:  # another copy could overwrite it
                distance = f"(uintptr_t){name} - (uintptr_t)arena"
                c(f"if ({distance} < {program.arena_bytes}) __builtin_trap();")
            slot = plus("(uint8_t *)arena", program.address(view))
            c(f"nn_move({slot}, {name}, {view.nbytes});")
        remark = "One sample forwards and backwards; its gradients are added to their sums"
        c(self._entry(program, "accumulate", remark, layer_count))
        self._read(c, "loss", program, program.outputs[0])
        self._read_samples(c)
        c(f"if (samples < {c_float(self.plan.graphs.training.batch_size)}) return loss;")
        c(f"return {self.name}_finish_batch(arena, state, learning_rate) ? loss : NAN;")
        return c

    def _finish(self, layer_count: int) -> CText:
        c, check, update = CText(), self.plan.check, self.plan.update
        self._read_samples(c)
        c("if (samples < 1.0f) return 1;")
        c(self._entry(check, "check", "Whether the batch's gradients are finite", layer_count))
        self._read(c, "factor", check, check.outputs[0])
        with c.block("if (factor > 0.0f)"):
            for name, view in zip(("learning_rate", "factor"), update.inputs, strict=True):
                slot = plus("(uint8_t *)arena", update.address(view))
                c(f"nn_move({slot}, &{name}, sizeof {name});")
            c(self._entry(update, "update", "The optimiser's step", layer_count))
        _clear(c, self.plan.state_span(self.plan.graphs.batch_states))
        c("return factor > 0.0f;")
        return c

    def _start_afresh(self, c: CText) -> None:
        _clear(c, self._optimizer)
        c(f"nn_move({self._mark_place}, {self._mark}, {MARK_BYTES});")

    def _restore(self) -> CText:
        numbers = range(len(self.plan.graphs.parameters))
        c = reset_body(self.plan.inference, self.definitions, numbers)
        self._start_afresh(c)
        return c

    def _save(self, header: str) -> CText:
        c = CText()
        c(f"nn_saved_write(saved, {header}, state, {self._weight_bytes});")
        return c

    def _load(self, header: str) -> CText:
        c = CText()
        c(f"int fault = nn_saved_check(saved, bytes, {header}, {self._weight_bytes});")
        c("if (fault) return fault;")
        c(f"nn_move(state, (const uint8_t *)saved + NN_SAVED_VALUES_AT, {self._weight_bytes});")
        self._start_afresh(c)
        c("return 0;")
        return c


def _clear(c: CText, span: range) -> None:
    c(f"nn_fill({plus('(uint8_t *)state', span.start)}, 0, {len(span) // 4});")
