"""Resource variables, which are always state, and subgraphs that are called or repeated."""

from dataclasses import replace

import numpy as np

from nnmcu.importers.tflite.call import Call, operator, stored_as
from nnmcu.importers.tflite.loops import loop
from nnmcu.ir.graph import INT32, State, Tensor
from nnmcu.ops import constant


@operator("VAR_HANDLE")
def variable(call: Call) -> Tensor:
    handle = constant(np.zeros((), INT32))
    call.reader.handles[handle] = call.option("Container"), call.option("SharedName")
    return handle


@operator("READ_VARIABLE")
def read_variable(call: Call) -> Tensor:
    reader, declared = call.reader, call.operator.outputs[0]
    name = reader.handles[call.x]
    if name not in reader.variables:
        initial = reader.initial.get(name, np.zeros(declared.shape))
        before = Tensor(declared.name, initial.shape, *call.to)
        raw = initial if initial.dtype == before.dtype else before.to_raw(initial)
        reader.states[name], reader.variables[name] = State(before, before, raw), before
    return reader.variables[name]


@operator("ASSIGN_VARIABLE")
def assign_variable(call: Call) -> list[Tensor]:
    reader, value = call.reader, call.input(1)
    name = reader.handles[call.x]
    reader.variables[name] = value
    if state := reader.states.get(name):
        if value.shape != state.before.shape:
            raise ValueError(f"the variable changes shape from {state.before.shape}")
        after = call.copied(value, stored_as(state.before))
        reader.states[name] = replace(state, after=after)
    return []


@operator("CALL_ONCE")
def initialise(call: Call) -> list[Tensor]:
    reader = call.reader
    variables, reader.variables = reader.variables, {}
    reader.call(call.builder, reader.subgraph(call.option("InitSubgraphIndex")), [])
    for name, value in reader.variables.items():
        if value.data is None:
            raise ValueError("the first value of a variable is not constant")
        reader.initial[name] = value.data
    reader.variables = variables
    return []


@operator("IF")
def choose(call: Call) -> list[Tensor]:
    branches = call.option("ElseSubgraphIndex"), call.option("ThenSubgraphIndex")
    chosen = call.reader.subgraph(branches[bool(call.array(0).item())])
    return call.reader.call(call.builder, chosen, call.given[1:])


@operator("WHILE")
def repeat(call: Call) -> list[Tensor]:
    condition, body = (
        call.reader.subgraph(call.option(f"{part}SubgraphIndex")) for part in ("Cond", "Body")
    )
    return loop(call, condition, body)
