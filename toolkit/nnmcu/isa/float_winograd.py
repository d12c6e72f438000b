"""The transforms of `isa.winograd` for floats, in C. They take the same arguments."""

from nnmcu.ctext import CText
from nnmcu.isa.encode import Routine
from nnmcu.isa.forms import FloatBias, Form
from nnmcu.isa.winograd import GROUP, OUTPUTS, POINTS, Runs


def _stores(values: list[str], step: int) -> list[str]:
    return [f"to[{n * step}] = {value};" for n, value in enumerate(values)]


def input_routine(pixel_bytes: int, gap: int, plane_bytes: int, tile_bytes: int) -> Routine:
    c, depth, plane = CText(), pixel_bytes // 4, plane_bytes // 4
    with c.loop("tile", "count"), c.loop("k", depth) as k:
        c(f"const float *from = (const float *)p0 + tile * {OUTPUTS * gap * depth} + {k};")
        c(f"float *to = (float *)p1 + tile * {tile_bytes // 4} + {k};")
        c(*(f"const float d{n} = from[{n * gap * depth}];" for n in range(POINTS)))
        c("const float even = d4 - d2, odd = 2.0f * (d3 - d1);")
        c("const float high = d4 - 4.0f * d2, low = d3 - 4.0f * d1;")
        values = ["4.0f * (d0 - d2) + even", "high + low", "high - low", "even + odd", "even - odd"]
        c(*_stores([*values, "d5 - d3 - 2.0f * odd"], plane))
    return Routine(tuple(c.lines), 2, 30, 45 * depth, 150, "C")


def weight_routine(runs: Runs, plane_bytes: int) -> Routine:
    """From the taps of a triple to one weight in each plane. The fractions are taken here."""
    c = CText()
    c("const float *from = (const float *)p0;", "float *to = (float *)p1;")
    values = ["0.25f * g0", "near - sixth", "near + sixth", "far + twelfth", "far - twelfth", "g2"]
    with c.loop("row", "count"):
        for count, taps in runs:
            with c.loop("k", count):
                c(*(f"const float g{n} = {'*from++' if n < taps else '0.0f'};" for n in range(3)))
                c("const float near = (g0 + g2) * (-1.0f / 6), sixth = g1 * (1.0f / 6);")
                c("const float far = g0 * (1.0f / 24) + g2 * (1.0f / 6), twelfth = 0.5f * sixth;")
                c(*_stores(values, plane_bytes // 4), "to++;")
    cycles = 35 * sum(count for count, _ in runs)
    return Routine(tuple(c.lines), 2, 30, cycles, 150 * len(runs), "C")


def output_routine(width: int, pixel_bytes: int, form: Form, columns: tuple[str, ...]) -> Routine:
    assert isinstance(form, FloatBias) and columns == ("bias",)
    c, pixel, tiles = CText(), pixel_bytes // 4, -(-width // OUTPUTS)
    values = ["m[0] + near_sum + far_sum", "near_gap + 2.0f * far_gap", "near_sum + 4.0f * far_sum"]
    values.append(f"near_gap + 8.0f * far_gap + m[{5 * GROUP}]")
    c("const float bias = *(const float *)p2;")
    with c.loop("row", "count"), c.loop("tile", tiles) as tile:
        c(f"const float *m = (const float *)p0 + (row * {tiles} + {tile}) * {POINTS * GROUP};")
        c(f"float *to = (float *)p1 + (row * {width} + {tile} * {OUTPUTS}) * {pixel};")
        for name, first, bias in (("near", GROUP, " + bias"), ("far", 3 * GROUP, "")):
            a, b = f"m[{first}]{bias}", f"m[{first + GROUP}]"
            c(f"const float {name}_sum = {a} + {b}, {name}_gap = {a} - {b};")
        for n, store in enumerate(_stores([form.in_c(value) for value in values], pixel)):
            exists = f"if ({tile} * {OUTPUTS} + {n} < {width}) "
            c(exists * (0 < width % OUTPUTS <= n) + store)
    return Routine(tuple(c.lines), 3, 30, 65 * tiles, 250, "C")
