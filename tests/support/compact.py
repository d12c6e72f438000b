"""The microkernels for small weights and for halves that each kind of core must offer."""

_INT4, _INT8 = " with int4 weights", " with int8 weights"
_MUL = {
    "int8": [f"paired MUL{_INT4}", f"MUL{_INT4}", f"portable C{_INT4} in place"],
    "int16": [f"MUL{_INT4}", f"portable C{_INT4}"],
    "float32": ["portable C"],
}
_UNPACKED = "SMLAD with unpacked int4 weights"
EXPECTED = {
    "pico": _MUL,
    "mps2_an385": _MUL,
    "nucleo_l4r5zi": {
        "int8": [
            f"chained SMLAD{_INT4}",
            f"chained SMLAD{_INT4} in place",
            f"SMLAD{_INT4}",
            f"SMLAD{_INT4} in place",
            f"zero-skipping UMLAL{_INT4}",
            "Winograd F(4, 3), wide SMLAD",
            "Winograd F(4x4, 3x3), wide SMLAD",
        ],
        "int16": [_UNPACKED, f"SMLAD{_INT4}", f"SMLAD{_INT4} in place"],
        "float32": [f"FPU{_INT8}", f"FPU{_INT8} in place"],
    },
    "mps3_an547": {
        "int8": [f"Helium int8{_INT4}{where}" for where in ("", " in place", " on patches")],
        "int16": [f"Helium int16{_INT4}{where}" for where in ("", " in place", " on patches")],
        "float32": [f"Helium float{_INT8}", f"Helium float{_INT8} in place"],
    },
}
HALVES = "Helium float16"
COMPACT_MICROKERNELS = {HALVES} | {
    title for core in EXPECTED.values() for titles in core.values() for title in titles
}
