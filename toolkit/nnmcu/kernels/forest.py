"""Walking decision trees, with integer comparisons alone.

Each feature that the trees read is first turned into its rank, in a column of the scratch. A
decision node is then 8 bytes, one read of most flash: its limit, and a word that holds its column
and both children. A child is a step forward to another node or, if negative, a leaf's `~number`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import c_type, plus, times
from nnmcu.ir.graph import FLOAT32, INT32, Array, Node
from nnmcu.kernels.kernel import Function, Kernel, Setting, aligned
from nnmcu.ops import Forest, Tree
from nnmcu.ops.forest import INFINITE_RANK

_CYCLES_PER_NODE = 15
_NODES_PER_PASS = 4  # of the loop, since a branch that is taken costs more than one that is not
_MOST_SUMS_IN_REGISTERS = 16


@dataclass(frozen=True)
class _Packed:
    """A forest as the tables that the kernel reads."""

    columns: Array  # each column's feature. The first `low_columns` give NaN the lowest rank
    low_columns: int
    nodes: Array  # [nodes, limit and word]
    child_bits: int  # of each child in the word
    children: Array | None  # [nodes, 2], for trees whose children do not fit the word
    leaves: Array  # [leaves, values]
    roots: Array  # for each tree: its first node,
    first_leaves: Array  # the leaf from which it counts,
    first_outputs: Array  # and the first output to which it adds


def _pack(op: Forest) -> _Packed:
    features = np.concatenate([tree.features for tree in op.trees])
    nan_is_high = ~np.concatenate([tree.nan_is_low for tree in op.trees])
    kinds, column = np.unique(nan_is_high.astype(np.int64) << 32 | features, return_inverse=True)
    child_bits = (32 - max(len(kinds) - 1, 1).bit_length()) // 2

    width = max(tree.leaves.shape[1] for tree in op.trees)
    first_outputs = [min(tree.first_output, op.outputs - width) for tree in op.trees]
    rows = [_widened(*pair, width) for pair in zip(op.trees, first_outputs, strict=True)]
    leaves, first_leaves, numbers = _shared_leaves(rows, 1 << child_bits - 1)
    children = np.concatenate([_steps(*pair) for pair in zip(op.trees, numbers, strict=True)])

    reach = int(max(children.max(), ~children.min()))
    fits = reach < 1 << child_bits - 1
    words = column.astype(np.int64)
    if fits:
        low, high = (children & (1 << child_bits) - 1).T
        words |= low << 32 - child_bits | high << 32 - 2 * child_bits
    limits = np.concatenate([tree.limits for tree in op.trees])
    return _Packed(
        columns=kinds & 0xFFFFFFFF,
        low_columns=int((kinds >> 32 == 0).sum()),
        nodes=np.stack([limits, words], 1).astype(np.uint32),
        child_bits=child_bits,
        children=None if fits else children.astype(np.min_scalar_type(~reach)),
        leaves=leaves,
        roots=np.cumsum([0] + [len(tree.features) for tree in op.trees[:-1]]),
        first_leaves=np.array(first_leaves),
        first_outputs=np.array(first_outputs),
    )


def _widened(tree: Tree, first_output: int, width: int) -> Array:
    before = tree.first_output - first_output
    return np.pad(tree.leaves, ((0, 0), (before, width - before - tree.leaves.shape[1])))


def _shared_leaves(trees: list[Array], most: int) -> tuple[Array, list[int], list[Array]]:
    """One table of leaves, where each tree's part of it starts, and each leaf's number in that.

    Neighbouring trees share equal leaves, for as long as their numbers stay below `most`.
    """
    table: list[bytes] = []
    shared: dict[bytes, int] = {}
    starts, numbers = [], []
    for leaves in trees:
        keys = [leaf.tobytes() for leaf in leaves]
        if len(shared.keys() | keys) > most:
            table, shared = [*table, *shared], {}
        starts.append(len(table))
        numbers.append(np.array([shared.setdefault(key, len(shared)) for key in keys]))
    values = np.frombuffer(b"".join([*table, *shared]), trees[0].dtype)
    return values.reshape(-1, trees[0].shape[1]), starts, numbers


def _steps(tree: Tree, leaf_numbers: Array) -> Array:
    steps = tree.children - np.arange(len(tree.children))[:, None]
    is_leaf = tree.children < 0
    steps[is_leaf] = ~leaf_numbers[~tree.children[is_leaf]]
    return np.asarray(steps)


def forest_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, x = node.op, node.inputs[0]
    assert isinstance(op, Forest)
    packed, rows = _pack(op), x.size // x.shape[-1]

    def write(f: Function) -> None:
        f.carve("ranks", INT32, 0)
        with f.loop("row", rows) as row:
            _write_ranks(f, packed, plus("in0", times(row, x.shape[-1])))
            _write_sums(f, packed, op, plus("out0", times(row, op.outputs)), setting)

    visited = sum(len(tree.features).bit_length() + 1 for tree in op.trees)
    cycles = rows * _CYCLES_PER_NODE * (visited + len(packed.columns))
    yield Kernel("forest", cycles, write, scratch_bytes=aligned(4 * len(packed.columns)))


def _entry(f: Function, name: str, values: Array, index: str) -> str:
    """An expression for `values[index]`. Only values that differ need a table."""
    if np.ptp(values) == 0:
        return str(values[0])
    if np.array_equal(values, np.arange(len(values))):
        return index
    return f"{f.constant(name, values.astype(np.min_scalar_type(values.max())))}[{index}]"


def _write_ranks(f: Function, packed: _Packed, features: str) -> None:
    with f.loop("column", len(packed.columns)) as column:
        feature = _entry(f, "features", packed.columns, column)
        of_nan = f"{column} < {packed.low_columns} ? INT32_MIN : INT32_MAX"
        if packed.low_columns in (0, len(packed.columns)):
            of_nan = "INT32_MIN" if packed.low_columns else "INT32_MAX"
        f(
            f"const int32_t bits = (int32_t)*(const nn_word *)({plus(features, feature)});",
            "const int32_t size = bits & 0x7FFFFFFF;",
            f"ranks[{column}] = size > {INFINITE_RANK:#x} ? ({of_nan}) : bits < 0 ? -size : size;",
        )


def _write_sums(f: Function, packed: _Packed, op: Forest, outputs: str, setting: Setting) -> None:
    kind, width = c_type(packed.leaves.dtype), packed.leaves.shape[1]
    in_registers = width == op.outputs <= _MOST_SUMS_IN_REGISTERS
    if in_registers:
        f(*(f"{kind} sum{n} = 0;" for n in range(width)))
    else:
        f(
            f"{kind} *const sums = {outputs};",
            f"for (int n = 0; n < {op.outputs}; n++) sums[n] = 0;",
        )
    # Without an FPU a sum is a call, and most of a classifier's leaves vote for one class.
    skips_zeros = packed.leaves.dtype == FLOAT32 and width > 1 and not setting.machine.has_fpu

    def add(total: str, n: int | str) -> str:
        guard = f"if (((const nn_word *)leaf)[{n}]) " if skips_zeros else ""
        return f"{guard}{total} += leaf[{n}];"

    with f.loop("tree", len(op.trees)) as tree:
        _write_walk(f, packed, tree)
        number = plus(_entry(f, "first_leaves", packed.first_leaves, tree), "~step")
        leaves = f.constant("leaves", packed.leaves)
        f(f"const {kind} *const leaf = {plus(leaves, times(f'({number})', width))};")
        if in_registers:
            f(*(add(f"sum{n}", n) for n in range(width)))
        else:
            first = _entry(f, "first_outputs", packed.first_outputs, tree)
            with f.loop("n", width) as n:
                f(add(f"sums[{plus(first, n)}]", n))
    if in_registers:
        f(*(f"({outputs})[{n}] = sum{n};" for n in range(width)))


def _write_walk(f: Function, packed: _Packed, tree: str) -> None:
    """Leaves `~step` as the number of the leaf that was reached."""
    nodes = f.constant("nodes", packed.nodes)
    root = _entry(f, "roots", packed.roots, tree)
    f(f"const uint32_t *node = {nodes} + 2 * {root};", "int32_t step;")
    with f.block("for (;;)"):
        for _ in range(_NODES_PER_PASS):
            with f.block():
                _write_step(f, packed, nodes)


def _write_step(f: Function, packed: _Packed, nodes: str) -> None:
    bits = packed.child_bits
    f("NN_OPAQUE(node);", "const int32_t limit = (int32_t)node[0];", "uint32_t word = node[1];")
    if packed.children is None:
        f(
            f"if (ranks[word & {(1 << 32 - 2 * bits) - 1:#x}] > limit) word <<= {bits};",
            f"step = (int32_t)word >> {32 - bits};",
        )
    else:
        children = f.constant("children", packed.children)
        f(f"step = {children}[(node - {nodes}) + (ranks[word] > limit)];")
    f("if (__builtin_expect(step < 0, 0)) break;", "node += 2 * step;")
