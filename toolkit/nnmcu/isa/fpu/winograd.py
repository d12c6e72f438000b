"""Winograd's F(4, 3) for floats. The transforms are in C."""

from dataclasses import dataclass

from nnmcu.ctext import CText, offset, plus
from nnmcu.ir.graph import Array
from nnmcu.isa.fpu.output import FloatStage, float_epilogue
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import MatrixMicrokernel, Winograd, WinogradRuns
from nnmcu.isa.routine import Routine

_GROUP, _OUTPUTS, _POINTS = Winograd.GROUP, Winograd.OUTPUTS, Winograd.POINTS


def _stores(values: list[str], step: int) -> list[str]:
    return [f"to[{n * step}] = {value};" for n, value in enumerate(values)]


@dataclass(frozen=True)
class FloatWinograd:
    """The `WinogradMicrokernels` around a float matrix microkernel."""

    products: MatrixMicrokernel

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        return float_epilogue(layer)

    def pack(self, weights: Array) -> Array:
        return weights

    def inputs(self, pixel_bytes: int, gap: int, plane_bytes: int, step: int) -> Routine:
        c, depth = CText(), pixel_bytes // 4
        with c.loop("tile", "count") as tile, c.loop("k", depth) as k:
            start = offset((tile, k), (_OUTPUTS * gap * depth, 1))
            c(f"const float *from = (const float *)row + {start};")
            c(f"float *to = (float *)transformed + {offset((tile, k), (step // 4, 1))};")
            c(*(f"const float d{n} = from[{n * gap * depth}];" for n in range(_POINTS)))
            c("const float even = d4 - d2, odd = 2.0f * (d3 - d1);")
            c("const float high = d4 - 4.0f * d2, low = d3 - 4.0f * d1;")
            values = ["4.0f * (d0 - d2) + even", "high + low", "high - low"]
            values += ["even + odd", "even - odd", "d5 - d3 - 2.0f * odd"]
            c(*_stores(values, plane_bytes // 4))
        return Routine(Winograd.INPUTS, tuple(c.lines), 30, 45 * depth, 150, "C")

    def weights(self, runs: WinogradRuns, plane_bytes: int) -> Routine:
        """The textbook form's fractions are all taken here."""
        c = CText()
        c("const float *from = (const float *)stored;", "float *to = (float *)transformed;")
        values = ["0.25f * g0", "near - sixth", "near + sixth", "far + twelfth", "far - twelfth"]
        with c.loop("row", "count"):
            for count, taps in runs:
                with c.loop("k", count):
                    for n in range(3):
                        c(f"const float g{n} = {'*from++' if n < taps else '0.0f'};")
                    c("const float near = (g0 + g2) * (-1.0f / 6), sixth = g1 * (1.0f / 6);")
                    c("const float far = g0 * (1.0f / 24) + g2 * (1.0f / 6);")
                    c("const float twelfth = 0.5f * sixth;")
                    c(*_stores([*values, "g2"], plane_bytes // 4), "to++;")
        cycles = 35 * sum(count for count, _ in runs)
        return Routine(Winograd.WEIGHTS, tuple(c.lines), 30, cycles, 150 * len(runs), "C")

    def outputs(self, width: int, pixel_bytes: int, epilogue: Epilogue) -> Routine:
        stage = epilogue.stage
        assert isinstance(stage, FloatStage)
        c, pixel, tiles = CText(), pixel_bytes // 4, -(-width // _OUTPUTS)
        values = ["m[0] + near_sum + far_sum", "near_gap + 2.0f * far_gap"]
        values += ["near_sum + 4.0f * far_sum", f"near_gap + 8.0f * far_gap + m[{5 * _GROUP}]"]
        c("const float bias = *(const float *)constants;")
        with c.loop("row", "count") as row, c.loop("tile", tiles) as tile:
            start = offset((row, tile), (tiles * _POINTS * _GROUP, _POINTS * _GROUP))
            c(f"const float *m = {plus('(const float *)sums', start)};")
            start = offset((row, tile), (width * pixel, _OUTPUTS * pixel))
            c(f"float *to = {plus('(float *)out', start)};")
            for name, first, bias in (("near", _GROUP, " + bias"), ("far", 3 * _GROUP, "")):
                a, b = f"m[{first}]{bias}", f"m[{first + _GROUP}]"
                c(f"const float {name}_sum = {a} + {b};")
                if width > 1:
                    c(f"const float {name}_gap = {a} - {b};")
            for n, store in enumerate(
                _stores([stage.in_c(each) for each in values], pixel)[:width]
            ):
                in_every_tile = n < width % _OUTPUTS or width % _OUTPUTS == 0
                c(store if in_every_tile else f"if (tile < {tiles - 1}) {store}")
        return Routine(Winograd.SUMS, tuple(c.lines), 30, 65 * tiles, 250, "C")
