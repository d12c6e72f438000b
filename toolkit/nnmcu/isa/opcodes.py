"""The one table of opcodes: what each reads and writes, and what kind of work it does.

What that work costs on a core is in `isa.timing`. The table serves the routines that nnmcu
writes, and the compiler's code when the estimate disassembles it.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any


class Kind(Enum):
    """Opcodes of one kind take the same path through every core."""

    MARKER = auto()  # a label or a barrier, which is no instruction
    ALU = auto()
    SHIFT = auto()
    EXTEND = auto()
    EXTEND_ADD = auto()
    BIT_FIELD = auto()
    PACK = auto()
    SATURATE = auto()
    SIMD = auto()  # on the bytes or halves of a core register
    MULTIPLY = auto()
    DIVIDE = auto()
    LOAD = auto()
    STORE = auto()
    PRELOAD = auto()
    BRANCH = auto()
    LOOP_END = auto()  # of a low-overhead loop
    IF_THEN = auto()
    FLOAT = auto()
    FLOAT_COMPARE = auto()
    FLOAT_FUSED = auto()
    FLOAT_DIVIDE = auto()
    FLOAT_MOVE = auto()
    VECTOR_INTEGER = auto()
    VECTOR_ROUNDING_SHIFT = auto()
    VECTOR_NARROW = auto()
    VECTOR_MULTIPLY = auto()  # floats too, whatever is done to them
    VECTOR_COMPARE = auto()
    VECTOR_EXTREME = auto()  # the largest or smallest of a vector's lanes
    VECTOR_MOVE = auto()
    PREDICATE = auto()


@dataclass(frozen=True)
class Opcode:
    """An instruction's name without its condition, width or data type, and its dependencies."""

    name: str
    kind: Kind
    results: int = 1  # how many of the first operands it writes
    merges: bool = False  # it reads its results too, to add to them or to keep a part
    accumulates: bool = False  # its last operand is added at the end, and so is needed late
    reads_flags: bool = False  # for a vector opcode, the flags are the predicate
    sets_flags: bool = False
    condition: bool = False  # its name ends in one, and it stands in an IT block of its own
    item_bytes: int = 0  # of each value that it loads or stores
    multiple: bool = False  # it loads or stores a list of registers


def _row(names: str, kind: Kind, **facts: Any) -> Iterator[Opcode]:
    return (Opcode(name, kind, **facts) for name in names.split())


def _with_flags(names: str, kind: Kind, **facts: Any) -> Iterator[Opcode]:
    """Each of the opcodes, and its twin that ends in S."""
    for each in _row(names, kind, **facts):
        yield from (each, replace(each, name=each.name + "s", sets_flags=True))


_SCALAR = [
    *_row("label barrier skip", Kind.MARKER, results=0),
    *_with_flags("add sub rsb neg and orr orn eor bic mov mvn", Kind.ALU),
    *_with_flags("adc sbc rrx", Kind.ALU, reads_flags=True),
    *_row("addw subw movw adr mrs dls", Kind.ALU),
    *_row("movt", Kind.ALU, merges=True),
    *_row("movgt movhi movne", Kind.ALU, merges=True, reads_flags=True, condition=True),
    *_row("cmp cmn tst teq", Kind.ALU, results=0, sets_flags=True),
    *_row("csel csinc csinv csneg cset csetm cinc cinv cneg", Kind.ALU, reads_flags=True),
    *_row("nop lctp msr dmb dsb isb cpsid cpsie bkpt udf svc wfi", Kind.ALU, results=0),
    *_with_flags("lsl lsr asr ror", Kind.SHIFT),
    *_row("sxtb sxth uxtb uxth sxtb16 uxtb16", Kind.EXTEND),
    *_row("sxtab sxtah uxtab uxtah sxtab16 uxtab16", Kind.EXTEND_ADD),
    *_row("sbfx ubfx rev rev16 revsh rbit", Kind.BIT_FIELD),
    *_row("bfi bfc", Kind.BIT_FIELD, merges=True),
    *_row("pkhbt pkhtb", Kind.PACK),
    *_row("ssat usat ssat16 usat16 qadd qsub qdadd qdsub", Kind.SATURATE),
    *_row("qadd8 qsub8 qadd16 qsub16 qasx qsax uqadd8 uqsub8 uqadd16 uqsub16", Kind.SATURATE),
    *_row("sadd8 ssub8 sadd16 ssub16 sasx ssax uadd8 usub8 uadd16 usub16", Kind.SIMD),
    *_row("shadd8 shsub8 shadd16 shsub16 shasx shsax sel clz", Kind.SIMD),
    *_row("usada8", Kind.SATURATE),
    *_row("asrl lsll lsrl srshrl sqshll", Kind.SIMD, results=2, merges=True),
    *_with_flags("mul", Kind.MULTIPLY),
    *_row("smuad smuadx smusd smusdx smmul smmulr smulwb smulwt", Kind.MULTIPLY),
    *_row("smulbb smulbt smultb smultt", Kind.MULTIPLY),
    *_row("mla mls smlad smladx smlsd smlsdx smlawb smlawt", Kind.MULTIPLY, accumulates=True),
    *_row("smlabb smlabt smlatb smlatt smmla smmlar smmls smmlsr", Kind.MULTIPLY, accumulates=True),
    *_row("smull umull", Kind.MULTIPLY, results=2),
    *_row("smlal umlal umaal smlald smlaldx smlsld", Kind.MULTIPLY, results=2, merges=True),
    *_row("smlalbb smlalbt smlaltb smlaltt", Kind.MULTIPLY, results=2, merges=True),
    *_row("sdiv udiv", Kind.DIVIDE),
    *_row("ldrb ldrsb", Kind.LOAD, item_bytes=1),
    *_row("ldrh ldrsh", Kind.LOAD, item_bytes=2),
    *_row("ldr vldr", Kind.LOAD, item_bytes=4),
    *_row("ldrd", Kind.LOAD, results=2, item_bytes=4, multiple=True),
    *_row("ldm ldmia ldmdb pop vldmia vldmdb vpop", Kind.LOAD, item_bytes=4, multiple=True),
    *_row("strb", Kind.STORE, results=0, item_bytes=1),
    *_row("strh", Kind.STORE, results=0, item_bytes=2),
    *_row("str vstr", Kind.STORE, results=0, item_bytes=4),
    # It takes 6 bytes with its IT, and so follows an "add.n" of 2, into which the IT folds.
    *_row("strne", Kind.STORE, results=0, item_bytes=4, reads_flags=True, condition=True),
    *_row("strd stm stmia stmdb push", Kind.STORE, results=0, item_bytes=4, multiple=True),
    *_row("vstmia vstmdb vpush", Kind.STORE, results=0, item_bytes=4, multiple=True),
    *_row("pld", Kind.PRELOAD, results=0),
    *_row("b bl bx blx cbz cbnz tbb tbh wls", Kind.BRANCH, results=0),
    *_row("beq bne bcs bhs bcc blo bmi bpl bvs bvc", Kind.BRANCH, results=0, reads_flags=True),
    *_row("bhi bls bge blt bgt ble", Kind.BRANCH, results=0, reads_flags=True),
    *_row("le letp", Kind.LOOP_END, merges=True),
    *_row("it", Kind.IF_THEN, results=0, reads_flags=True),
    *_row("vadd vsub vmul vnmul vcvt vcvta vcvtm vcvtn vcvtp vcvtr", Kind.FLOAT),
    *_row("vmaxnm vminnm vrinta vrintm vrintn vrintp vrintr vrintx vrintz", Kind.FLOAT),
    *_row("vcvtb vcvtt", Kind.FLOAT),
    *_row("vcmp vcmpe", Kind.FLOAT_COMPARE, results=0, sets_flags=True),
    *_row("vmla vmls vnmla vnmls vfma vfms vfnma vfnms", Kind.FLOAT_FUSED, merges=True),
    *_row("vdiv vsqrt", Kind.FLOAT_DIVIDE),
    *_row("vmov vabs vneg", Kind.FLOAT_MOVE),
    *_row("vmovgt vmovge", Kind.FLOAT_MOVE, merges=True, reads_flags=True, condition=True),
    *_row("vseleq vselge vselgt vselvs", Kind.FLOAT_MOVE, reads_flags=True),
    *_row("vmrs vmsr", Kind.FLOAT_MOVE, results=0, reads_flags=True, sets_flags=True),
    *_row("vctp vpnot", Kind.PREDICATE, results=0, sets_flags=True),
    *_row("vpst", Kind.PREDICATE, results=0, reads_flags=True),
]

# Helium's, which have a Q register among their operands. Many share a name with the FPU's.
_VECTOR = [
    *_row("vadd vsub vqadd vqsub vhadd vhsub vrhadd vneg vqneg vabs vqabs", Kind.VECTOR_INTEGER),
    *_row("vabd vmax vmin vand vorr vorn veor vbic vmvn vclz vcls vdup", Kind.VECTOR_INTEGER),
    *_row("vshl vshr vshllb vshllt vmovlb vmovlt vrev16 vrev32 vrev64", Kind.VECTOR_INTEGER),
    *_row("vcadd vhcadd vbrsr", Kind.VECTOR_INTEGER),
    *_row("vidup vddup viwdup", Kind.VECTOR_INTEGER, results=2, merges=True),
    *_row("vsli vsri vmaxa vmina", Kind.VECTOR_INTEGER, merges=True),
    *_row("vpsel", Kind.VECTOR_INTEGER, reads_flags=True),
    *_row("vrshl vrshr vqshl vqshlu vqrshl", Kind.VECTOR_ROUNDING_SHIFT),
    *_row("vmovnb vmovnt vqmovnb vqmovnt vqmovunb vqmovunt", Kind.VECTOR_NARROW, merges=True),
    *_row("vshrnb vshrnt vrshrnb vrshrnt vqshrnb vqshrnt", Kind.VECTOR_NARROW, merges=True),
    *_row("vqrshrnb vqrshrnt vqshrunb vqshrunt", Kind.VECTOR_NARROW, merges=True),
    *_row("vmul vmulh vrmulh vmullb vmullt vqdmulh vqrdmulh vcmul", Kind.VECTOR_MULTIPLY),
    *_row("vmladav vaddv vmaxnm vminnm vcvt vcvta vcvtm vcvtn vcvtp", Kind.VECTOR_MULTIPLY),
    *_row("vrinta vrintm vrintn vrintp vrintx vrintz vmlav", Kind.VECTOR_MULTIPLY),
    *_row("vmla vmlas vqdmlah vqrdmlah vqdmlash vqrdmlash", Kind.VECTOR_MULTIPLY, merges=True),
    *_row("vfma vfmas vfms vcmla vmladava vmlava vaddva", Kind.VECTOR_MULTIPLY, merges=True),
    *_row("vcvtb vcvtt vmaxnma", Kind.VECTOR_MULTIPLY, merges=True),
    *_row("vmlaldav vmlalv vaddlv", Kind.VECTOR_MULTIPLY, results=2),
    *_row("vmlaldava vmlalva vaddlva", Kind.VECTOR_MULTIPLY, results=2, merges=True),
    *_row("vcmp vpt", Kind.VECTOR_COMPARE, results=0, sets_flags=True),
    *_row("vmaxv vminv vmaxav vmaxnmv vminnmv", Kind.VECTOR_EXTREME, merges=True),
    *_row("vmov", Kind.VECTOR_MOVE),
    *_row("vldrb", Kind.LOAD, item_bytes=1),
    *_row("vldrh", Kind.LOAD, item_bytes=2),
    *_row("vldrw vldrd", Kind.LOAD, item_bytes=4),
    *_row("vld20 vld21 vld40 vld41 vld42 vld43", Kind.LOAD, item_bytes=4, merges=True),
    *_row("vstrb", Kind.STORE, results=0, item_bytes=1),
    *_row("vstrh", Kind.STORE, results=0, item_bytes=2),
    *_row("vstrw vstrd vst20 vst21 vst40 vst41 vst42 vst43", Kind.STORE, results=0, item_bytes=4),
]

OPCODES = {(each.name, False): each for each in _SCALAR}
OPCODES |= {(each.name, True): each for each in _VECTOR}


@functools.cache
def opcode(mnemonic: str, vector: bool = False) -> Opcode:
    """The entry for a mnemonic such as "vadd.f32". One that is not listed raises KeyError."""
    found = OPCODES[mnemonic.partition(".")[0], vector]
    if found.kind is Kind.VECTOR_INTEGER and ".f" in mnemonic:
        return replace(found, kind=Kind.VECTOR_MULTIPLY)
    return found
