"""Resource variables, which are always state, and subgraphs that are called or repeated."""

from dataclasses import replace

import numpy as np

from nnmcu.importers.functions import check_branches
from nnmcu.importers.tflite.arithmetic import chosen
from nnmcu.importers.tflite.call import OPERATORS, Call, storage, stored_as, unsupported
from nnmcu.importers.tflite.loops import loop
from nnmcu.importers.tflite.reader import inline
from nnmcu.ir.graph import INT32, State, Tensor
from nnmcu.ops import constant


@OPERATORS.define("VAR_HANDLE")
def variable(call: Call) -> Tensor:
    handle = constant(np.zeros((), INT32))
    call.importer.handles[handle] = call.option("Container"), call.option("SharedName")
    return handle


@OPERATORS.define("READ_VARIABLE")
def read_variable(call: Call) -> Tensor:
    importer, declared = call.importer, call.operator.outputs[0]
    name = importer.handles[call.x]
    if name not in importer.variables:
        initial = importer.initial.get(name, np.zeros(declared.shape))
        before = Tensor(declared.name, initial.shape, *call.to)
        raw = initial if initial.dtype == before.dtype else before.to_raw(initial)
        importer.states[name], importer.variables[name] = State(before, before, raw), before
    return importer.variables[name]


@OPERATORS.define("ASSIGN_VARIABLE")
def assign_variable(call: Call) -> list[Tensor]:
    importer, value = call.importer, call.input(1)
    name = importer.handles[call.x]
    importer.variables[name] = value
    if state := importer.states.get(name):
        if value.shape != state.before.shape:
            raise ValueError(f"the variable changes shape from {state.before.shape}")
        after = call.copied(value, stored_as(state.before))
        importer.states[name] = replace(state, after=after)
    return []


@OPERATORS.define("CALL_ONCE")
def initialise(call: Call) -> list[Tensor]:
    importer = call.importer
    variables, importer.variables = importer.variables, {}
    inline(importer, call.builder, importer.subgraph(call.option("InitSubgraphIndex")), [])
    for name, value in importer.variables.items():
        if value.data is None:
            raise ValueError("the first value of a variable is not constant")
        importer.initial[name] = value.data
    importer.variables = variables
    return []


@OPERATORS.define("IF")
def choose(call: Call) -> list[Tensor]:
    importer = call.importer
    then, otherwise = call.option("ThenSubgraphIndex"), call.option("ElseSubgraphIndex")

    def run(index: int) -> list[Tensor]:
        return inline(importer, call.builder, importer.subgraph(index), call.given[1:])

    if call.x.data is not None:
        return run(then if call.x.data.item() else otherwise)
    name, before = call.builder.layer, (dict(importer.states), dict(importer.variables))
    results = run(then), run(otherwise)
    call.builder.layer = name
    if before != (importer.states, importer.variables):
        raise unsupported("a choice at run time between branches that hold state")
    condition, made = call.builder.reshape(call.x, ()), []
    for a, b, declared in zip(*results, call.operator.outputs, strict=True):
        check_branches(a, b)
        made.append(chosen(call, condition, a, b, storage(declared)))
    return made


@OPERATORS.define("WHILE")
def repeat(call: Call) -> list[Tensor]:
    condition, body = (
        call.importer.subgraph(call.option(f"{part}SubgraphIndex")) for part in ("Cond", "Body")
    )
    return loop(call, condition, body)
