"""Lines that keep the compiler from changing how floats round, whatever flags it is given."""

# A fused multiply-add rounds differently, and on these cores is slower too.
NO_FUSED_FLOATS = (
    "#if defined(__clang__)",
    "#pragma STDC FP_CONTRACT OFF",
    "#elif defined(__GNUC__)",
    '#pragma GCC optimize("fp-contract=off")',
    "#endif",
)

NO_FAST_MATH = (
    "/* The results depend on the order of float operations, which -ffast-math would change. */",
    "#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) \\",
    "    || defined(__RECIPROCAL_MATH__) || __FINITE_MATH_ONLY__",
    "#if !defined(__clang__)",
    '#pragma GCC optimize("no-fast-math", "no-associative-math", "no-reciprocal-math")',
    "#elif __clang_major__ >= 12",
    "#pragma clang fp reassociate(off)",
    "#endif",
    "#endif",
)
