/* Small functions that the generated layers share. Each file that includes this has its own. */
#ifndef NNMCU_SUPPORT_H
#define NNMCU_SUPPORT_H

#include <limits.h>
#include <stdint.h>

#if INT_MAX < 0x7FFFFFFF || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "this code needs a little-endian processor, and an int of at least 32 bits"
#endif

#define NN_INLINE static inline __attribute__((always_inline, unused))
#define NN_SHARED static __attribute__((noinline, unused))
#ifdef __clang__
#define NN_UNROLL _Pragma("clang loop unroll_count(4)")
#else
#define NN_UNROLL _Pragma("GCC unroll 4")
#endif
/* Hides where a value came from, so that the compiler neither takes it apart nor keeps sums of it. */
#define NN_OPAQUE(value) __asm__("" : "+r"(value))
#define NN_VALUE __attribute__((unused)) const /* its bounds may prove that it does not matter */

/* ---- Memory. The C library's functions often move one byte at a time, so these do not use it. */

typedef uint32_t __attribute__((may_alias)) nn_word;
typedef struct __attribute__((packed, may_alias)) { uint32_t value; } nn_loose_word;

NN_INLINE uint32_t nn_load4(const void *from) { return ((const nn_loose_word *)from)->value; }
NN_INLINE void nn_store4(void *to, uint32_t value) { ((nn_loose_word *)to)->value = value; }

#if defined(__ARM_FEATURE_MVE) && (__ARM_FEATURE_MVE & 1)
#define NN_HAS_HELIUM
#endif

/* Copies upwards, so the target may overlap the source from below. */
NN_SHARED void nn_copy(void *target, const void *source, int bytes) {
    unsigned char *to = (unsigned char *)target;
    const unsigned char *from = (const unsigned char *)source;
#ifdef NN_HAS_HELIUM
    __asm__ volatile("wlstp.8 lr, %2, 2f\n"
                     "1: vldrb.u8 q0, [%1], #16\n"
                     "vstrb.8 q0, [%0], #16\n"
                     "letp lr, 1b\n"
                     "2:"
                     : "+&r"(to), "+&r"(from) : "r"(bytes) : "lr", "d0", "d1", "memory");
#else
    const int is_aligned = (((uintptr_t)to | (uintptr_t)from) & 3) == 0;
#ifdef __thumb__
    for (; is_aligned && bytes >= 64; bytes -= 64) {
        __asm__ volatile(".rept 4\n"
                         "ldmia %1!, {r3-r6}\n"
                         "stmia %0!, {r3-r6}\n"
                         ".endr"
                         : "+l"(to), "+l"(from), "+r"(bytes) : : "r3", "r4", "r5", "r6", "memory");
    }
#endif
#ifdef __ARM_FEATURE_UNALIGNED
    for (; bytes >= 16; bytes -= 16, to += 16, from += 16) {
        const uint32_t a = nn_load4(from), b = nn_load4(from + 4);
        const uint32_t c = nn_load4(from + 8), d = nn_load4(from + 12);
        nn_store4(to, a), nn_store4(to + 4, b), nn_store4(to + 8, c), nn_store4(to + 12, d);
        NN_OPAQUE(bytes);
    }
#endif
    for (; is_aligned && bytes >= 4; bytes -= 4, to += 4, from += 4) {
        *(volatile nn_word *)(void *)to = *(const nn_word *)(const void *)from;
        NN_OPAQUE(bytes);
    }
    while (bytes-- > 0) *(volatile unsigned char *)to++ = *from++;
#endif
}

/* Any overlap is allowed, as when one model's output slot is the next model's input. */
NN_INLINE void nn_move(void *target, const void *source, int bytes) {
    if (target == source) return;
    if ((uintptr_t)target - (uintptr_t)source >= (uintptr_t)bytes) {
        nn_copy(target, source, bytes);
        return;
    }
    while (bytes-- > 0) ((volatile unsigned char *)target)[bytes] = ((const unsigned char *)source)[bytes];
}

/* Fills whole words, from an aligned address. */
NN_SHARED void nn_fill(void *target, uint32_t pattern, int words) {
#ifdef NN_HAS_HELIUM
    __asm__ volatile("vdup.32 q0, %1\n"
                     "wlstp.32 lr, %2, 2f\n"
                     "1: vstrw.32 q0, [%0], #16\n"
                     "letp lr, 1b\n"
                     "2:"
                     : "+&r"(target) : "r"(pattern), "r"(words) : "lr", "d0", "d1", "memory");
#else
    volatile nn_word *to = (nn_word *)target;
    for (; words >= 4; words -= 4, to += 4) {
        to[0] = pattern, to[1] = pattern, to[2] = pattern, to[3] = pattern;
    }
    while (words-- > 0) *to++ = pattern;
#endif
}

/* ---- Integers. Right shifts of negative numbers are arithmetic on every supported compiler. */

NN_INLINE int32_t nn_min(int32_t a, int32_t b) { return a < b ? a : b; }
NN_INLINE int32_t nn_max(int32_t a, int32_t b) { return a > b ? a : b; }
NN_INLINE int32_t nn_clamp(int32_t x, int32_t low, int32_t high) {
    return nn_min(nn_max(x, low), high);
}
NN_INLINE int32_t nn_narrow(int64_t x, int32_t low, int32_t high) {
    return x < low ? low : x > high ? high : (int32_t)x;
}
NN_INLINE int32_t nn_shift_left(int32_t x, int bits) { return (int32_t)((uint32_t)x << bits); }
NN_INLINE int32_t nn_wrapping_add(int32_t a, int32_t b) {
    return (int32_t)((uint32_t)a + (uint32_t)b);
}
NN_INLINE int32_t nn_wrapping_subtract(int32_t a, int32_t b) {
    return (int32_t)((uint32_t)a - (uint32_t)b);
}
NN_INLINE int32_t nn_wrapping_multiply(int32_t a, int32_t b) {
    return (int32_t)((uint32_t)a * (uint32_t)b);
}
/* C leaves a quotient undefined where the divisor is 0, and for the lowest value over -1. */
NN_INLINE int32_t nn_wrapping_divide(int32_t a, int32_t b) {
    return b == 0 ? 0 : b == -1 ? nn_wrapping_subtract(0, a) : a / b;
}

#ifdef __ARM_FEATURE_SAT
#define NN_SATURATE(x, bits) ((int32_t)__builtin_arm_ssat(x, bits))
#else
#define NN_SATURATE(x, bits) nn_clamp(x, -(1 << ((bits) - 1)), (1 << ((bits) - 1)) - 1)
#endif

/* The high word of a * b + bias, where the bias is 0 or 2**31. */
NN_INLINE int32_t nn_high_word(int32_t a, int32_t b, uint32_t bias) {
#if defined(__ARM_ARCH_ISA_THUMB) && __ARM_ARCH_ISA_THUMB == 1 /* no long multiply */
    const int32_t a_low = a & 0xFFFF, a_high = a >> 16, b_low = b & 0xFFFF, b_high = b >> 16;
    const uint32_t lowest = (uint32_t)a_low * (uint32_t)b_low >> 16;
    const int32_t middle = a_high * b_low + (int32_t)lowest;
    const int32_t other = a_low * b_high + (middle & 0xFFFF);
    return a_high * b_high + (middle >> 16) + (other >> 16) + (bias ? other >> 15 & 1 : 0);
#else
    return (int32_t)(((int64_t)a * b + bias) >> 32);
#endif
}

NN_INLINE int32_t nn_high(int32_t a, int32_t b) { return nn_high_word(a, b, 0); }

NN_INLINE int32_t nn_high_rounded(int32_t a, int32_t b) {
#if defined(__ARM_FEATURE_DSP) && defined(__thumb2__)
    int32_t result;
    __asm__("smmulr %0, %1, %2" : "=r"(result) : "r"(a), "r"(b));
    return result;
#else
    return nn_high_word(a, b, 0x80000000u);
#endif
}

/* The product of two Q0.31 numbers, with halves rounded up. Where 2 * a wraps, b makes up for it. */
NN_INLINE int32_t nn_high_product(int32_t a, int32_t b) {
    const int32_t twice = nn_shift_left(a, 1), wraps = (a >> 31) - (twice >> 31);
    return (int32_t)((uint32_t)nn_high_rounded(twice, b) + (uint32_t)wraps * (uint32_t)b);
}

NN_INLINE int64_t nn_shift_half_up(int64_t x, int bits) {
    return bits ? ((x >> (bits - 1)) + 1) >> 1 : x;
}

NN_INLINE int32_t nn_less_if_negative(int32_t x) { return x + (x >> 31); }

NN_INLINE int32_t nn_shift_half_away(int32_t x, int bits) {
    if (bits == 0) return x;
    x = nn_less_if_negative(x) >> (bits - 1);
    return (x >> 1) + (x & 1);
}

/* TFLite's multiplication by a real number, for any operands. */
NN_SHARED int32_t nn_rescale_twice(int64_t x, int32_t multiplier, int left, int right) {
    const int64_t shifted = nn_narrow(x, INT32_MIN, INT32_MAX) * ((int64_t)1 << left);
    const int32_t product = nn_high_product(nn_narrow(shifted, INT32_MIN, INT32_MAX), multiplier);
    return nn_shift_half_away(product, right);
}

/* The same to an 8-bit output, with no product wider than 32 bits. */
NN_INLINE int32_t nn_split_rescale(int32_t x, int32_t span, int32_t upper, int32_t lower,
                                   int32_t addend, int bits, int shift) {
    x = span - (x & ~(x >> 31));
    const uint32_t t = (uint32_t)(span - (x & ~(x >> 31)));
    return (int32_t)(t * (uint32_t)upper + (t * (uint32_t)lower >> bits) + (uint32_t)addend) >> shift;
}

NN_INLINE int32_t nn_divide_half_away(int32_t x, int32_t divisor) {
    return (x + (x > 0 ? divisor / 2 : -(divisor / 2))) / divisor;
}

/* The floor of the square root. */
NN_SHARED uint32_t nn_root(uint32_t x) {
#ifdef __ARM_FEATURE_IDIV /* Newton's steps fall towards it from above, and then stop falling */
    if (x == 0) return 0;
    const int half = (32 - __builtin_clz(x)) >> 1;
    for (uint32_t root = ((1u << half) + (x >> half)) >> 1;;) {
        const uint32_t next = (root + x / root) >> 1;
        if (next >= root) return root;
        root = next;
    }
#else
    uint32_t root = 0;
    for (uint32_t bit = 1u << 15; bit; bit >>= 1) {
        if ((root | bit) * (root | bit) <= x) root |= bit;
    }
    return root;
#endif
}

/* 1 / (2 * half) in Q0.31, for `half` from 1/2 to 1, by Newton's method from 48/17 - 32/17 half. */
NN_INLINE int32_t nn_reciprocal(int32_t half) {
    int32_t inverse = 1515870810 + nn_high_product(half, -1010580540);
    for (int step = 0; step < 3; step++) {
        inverse += 4 * nn_high_product(inverse, (1 << 29) - nn_high_product(half, inverse));
    }
    return inverse >= 1 << 30 ? INT32_MAX : 2 * inverse;
}

/* a / b, times a Q0.31 multiplier and shifted right. A divisor of 0 gives 2**16 with a's sign. */
NN_SHARED int32_t nn_quotient(int32_t a, int32_t b, int32_t multiplier, int right) {
    if (b == 0) return ((a > 0) - (a < 0)) * 65536;
    if (b < 0) a = -a, b = -b;
    const int spare = __builtin_clz(2 * (uint32_t)(a ^ (a >> 31)) + 1);
    const int zeros = __builtin_clz((uint32_t)b), shift = right + spare + 31 - zeros;
    const int32_t ratio = nn_high_product(nn_shift_left(a, spare), nn_reciprocal(b << (zeros - 1)));
    return shift > 31 ? 0 : nn_shift_half_away(nn_high_product(ratio, multiplier), shift);
}

/* 1 / sqrt(x) for x from 0, which counts as 1, to 2**29: a Q0.31 number and a right shift. */
typedef struct { int32_t multiplier; int right; } nn_factor;

NN_SHARED nn_factor nn_inverse_root(int32_t x) {
    nn_factor result = {INT32_MAX, 0};
    if (x <= 1) return result;
    const int pairs = (__builtin_clz((uint32_t)x) - 3) >> 1;
    const int32_t half = ((x << 2 * pairs) + 2) >> 2;
    int32_t root = 1 << 28;
    for (int step = 0; step < 5; step++) {
        const int32_t cube = 64 * nn_high_product(nn_high_product(root, root), root);
        root = 8 * (nn_high_product(3 << 27, root) - nn_high_product(half, cube));
    }
    result.multiplier = nn_high_product(root, 1518500250) << nn_max(pairs - 11, 0); /* sqrt(1/2) */
    result.right = nn_max(11 - pairs, 0);
    return result;
}

NN_INLINE int32_t nn_times(int32_t x, nn_factor factor, int left) {
    const int shift = left - factor.right;
    const int32_t product = nn_high_product(nn_shift_left(x, nn_max(shift, 0)), factor.multiplier);
    return nn_shift_half_away(product, nn_max(-shift, 0));
}

NN_INLINE int32_t nn_inverse_root_q20(int32_t x) { return nn_times(1, nn_inverse_root(x), 20); }

/* ---- Four int8 values in a word. */

#if defined(__ARM_FEATURE_DSP) && defined(__thumb2__)
NN_INLINE uint32_t nn_max4(uint32_t a, uint32_t b) {
    uint32_t result;
    __asm__("ssub8 %0, %1, %2\n\tsel %0, %1, %2" : "=&r"(result) : "r"(a), "r"(b) : "cc");
    return result;
}

/* The same for two int16 values. */
NN_INLINE uint32_t nn_max2(uint32_t a, uint32_t b) {
    uint32_t result;
    __asm__("ssub16 %0, %1, %2\n\tsel %0, %1, %2" : "=&r"(result) : "r"(a), "r"(b) : "cc");
    return result;
}

/* Adds bytes 0 and 2, or 1 and 3, to two 16-bit sums. */
NN_INLINE uint32_t nn_add_even(uint32_t sums, uint32_t bytes) {
    __asm__("sxtab16 %0, %0, %1" : "+r"(sums) : "r"(bytes));
    return sums;
}

NN_INLINE uint32_t nn_add_odd(uint32_t sums, uint32_t bytes) {
    __asm__("sxtab16 %0, %0, %1, ror #8" : "+r"(sums) : "r"(bytes));
    return sums;
}
#endif

/* ---- Floats. */

NN_INLINE float nn_from_bits(uint32_t bits) {
    const union { uint32_t bits; float value; } both = {bits};
    return both.value;
}

/* Any finite half. */
NN_INLINE float nn_from_half(uint32_t half) {
    const uint32_t sign = (half & 0x8000u) << 16, rest = (half & 0x7FFFu) << 13;
    if (half & 0x7C00u) return nn_from_bits(sign | (rest + (112u << 23)));
    return nn_from_bits(sign | rest | 113u << 23) - nn_from_bits(sign | 113u << 23);
}

NN_INLINE uint32_t nn_to_bits(float value) {
    const union { float value; uint32_t bits; } both = {value};
    return both.bits;
}

/* x / scale within these limits, with halves rounded away from zero. NaN gives the lowest value. */
NN_SHARED int32_t nn_steps(float x, float scale, int32_t low, int32_t high) {
    const float steps = x / scale;
    if (!(steps > (float)low)) return low;
    if (steps >= (float)high) return high;
    const int32_t whole = (int32_t)steps;
    const float rest = steps - (float)whole;
    return whole + (rest >= 0.5f) - (rest <= -0.5f);
}

/* The raw value for x. A product with the scale's reciprocal, to 1/4096 of a step, rounds as the
 * quotient does unless it lies near a half. Only those, and values far out of range, are divided. */
NN_INLINE int32_t nn_quantize(float x, float scale, int32_t zero_point, int32_t low, int32_t high) {
    const float fine = x * (4096.0f / scale);
    const int32_t margin = 2 + (nn_max(high - zero_point, zero_point - 1 - low) >> 10); /* its error */
    if (__builtin_expect(margin < 256 && nn_to_bits(fine) << 1 < 0x4E800000u << 1, 1)) { /* 2**30 */
        const int32_t raised = (int32_t)fine + zero_point * 4096 + 2048 + margin;
        if (__builtin_expect((raised & 4095) >= 2 * margin, 1)) {
            return nn_clamp(raised >> 12, low, high);
        }
    }
    return nn_steps(x, scale, low - zero_point, high - zero_point) + zero_point;
}

/* exp(x) - minus, to float32 precision even where the two nearly cancel. */
NN_INLINE float nn_inline_exp_minus(float x, float minus) {
    if (__builtin_expect(__builtin_fabsf(x) > 87.0f, 0)) x = x < 0.0f ? -87.0f : 87.0f;
    const int32_t exponent = (int32_t)(x * 1.442695f + 127.5f);
    const float n = (float)(exponent - 127), power = nn_from_bits((uint32_t)exponent << 23);
    const float r = x - n * 0.693359375f + n * 2.1219444e-4f, r2 = r * r; /* log 2, in two parts */
    const float series = (0.5f + r * 0.16666576f) + r2 * (0.041666467f + r * 0.008363f + r2 * 0.0013934f);
    return power * (r + r2 * series) + (power - minus);
}

NN_SHARED float nn_exp_minus(float x, float minus) { return nn_inline_exp_minus(x, minus); }
NN_INLINE float nn_expm1(float x) { return nn_exp_minus(x, 1.0f); }

NN_INLINE float nn_exp(float x) {
#ifdef __ARM_FP /* inlined, a loop keeps the constants in registers; without an FPU it would bloat */
    return nn_inline_exp_minus(x, 0.0f);
#else
    return nn_exp_minus(x, 0.0f);
#endif
}

/* nn_exp stops at -87 and 87. This goes on to 0 and to infinity, as the square of exp(x / 2). */
NN_INLINE float nn_exp_unlimited(float x) {
    const int is_far = __builtin_expect(__builtin_fabsf(x) > 87.0f, 0);
    const float power = nn_exp(is_far ? 0.5f * x : x);
    return is_far ? power * power : power;
}

/* For x from 1 to 2**126, where a core without division can do without its special cases. */
NN_INLINE float nn_moderate_reciprocal(float x) { return 1.0f / x; }

/* A minimax fit for |x| <= 4.5, good to float32 precision. */
#ifdef __ARM_FP /* as for nn_exp */
NN_INLINE
#else
NN_SHARED
#endif
float nn_tanh_near_zero(float x) {
    const float s = x * x;
    const float above = ((5.5160576e-06f * s + 0.0025607818f) * s + 0.12599425f) * s + 1.0f;
    const float below = ((0.0001754555f * s + 0.022336952f) * s + 0.4593274f) * s + 1.0f;
    return x * above / below;
}

NN_INLINE float nn_sigmoid(float x) {
    if (__builtin_expect(__builtin_fabsf(x) > 9.0f, 0)) return 1.0f / nn_exp_minus(-x, -1.0f);
    return 0.5f + 0.5f * nn_tanh_near_zero(0.5f * x);
}

NN_INLINE float nn_tanh(float x) {
    if (__builtin_expect(__builtin_fabsf(x) > 4.5f, 0)) return 1.0f - 2.0f / nn_exp_minus(x + x, -1.0f);
    return nn_tanh_near_zero(x);
}

NN_INLINE float nn_minf(float a, float b) { return a > b ? b : a; }
NN_INLINE float nn_maxf(float a, float b) { return a < b ? b : a; }

#endif
