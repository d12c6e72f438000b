
/* ---- Spectra. The integer functions mirror ops/fourier.py and ops/band_sums.py. */
#ifndef NNMCU_SIGNAL_H
#define NNMCU_SIGNAL_H

/* x * factor >> 16, for a factor of 16 bits. */
NN_INLINE int32_t nn_signal_times(int32_t x, int32_t factor) {
#if defined(__ARM_FEATURE_DSP) && defined(__thumb2__)
    int32_t result;
    __asm__("smulwb %0, %1, %2" : "=r"(result) : "r"(x), "r"(factor));
    return result;
#else
    return (x >> 16) * factor + ((x & 0xFFFF) * factor >> 16);
#endif
}

NN_INLINE int32_t nn_signal_plus_times(int32_t sum, int32_t x, int32_t factor) {
#if defined(__ARM_FEATURE_DSP) && defined(__thumb2__)
    __asm__("smlawb %0, %1, %2, %0" : "+r"(sum) : "r"(x), "r"(factor));
    return sum;
#else
    return nn_wrapping_add(sum, nn_signal_times(x, factor));
#endif
}

/* Adds x to two sums, by the next two weights. */
NN_INLINE void nn_signal_weigh(int32_t *a, int32_t *b, int32_t x, const int16_t **weights) {
#if defined(__ARM_FEATURE_DSP) && defined(__thumb2__)
    const uint32_t pair = *(const nn_word *)(const void *)*weights;
    __asm__("smlawb %0, %1, %2, %0" : "+r"(*a) : "r"(x), "r"(pair));
    __asm__("smlawt %0, %1, %2, %0" : "+r"(*b) : "r"(x), "r"(pair));
#else
    *a = nn_signal_plus_times(*a, x, (*weights)[0]);
    *b = nn_signal_plus_times(*b, x, (*weights)[1]);
#endif
    *weights += 2;
}

/* Between two points, at a position with 16 fractional bits. */
NN_INLINE uint32_t nn_signal_between(const uint16_t *points, uint32_t x) {
    const uint16_t *pair = points + (x >> 16);
    return pair[0] + ((uint32_t)(pair[1] - pair[0]) * (x & 0xFFFF) >> 16);
}

NN_INLINE int32_t nn_signal_magnitude(const uint16_t *roots, int32_t real, int32_t imaginary) {
    uint32_t a = (uint32_t)(real < 0 ? -real : real);
    uint32_t b = (uint32_t)(imaginary < 0 ? -imaginary : imaginary);
    const int zeros = __builtin_clz(a | b | 1);
    a = a << zeros >> 17, b = b << zeros >> 17;
    return (int32_t)(nn_signal_between(roots, (a * a + b * b) >> 8) << 16 >> (zeros - 1));
}

/* mantissa * 2 ** exponent */
typedef struct { uint32_t mantissa; int32_t exponent; } nn_signal_number;

/* The mantissas must add up to less than 2**32. */
NN_INLINE nn_signal_number nn_signal_add(nn_signal_number a, nn_signal_number b) {
    const int32_t exponent = nn_max(a.exponent, b.exponent);
    a.mantissa >>= nn_min(exponent - a.exponent, 31);
    b.mantissa >>= nn_min(exponent - b.exponent, 31);
    return (nn_signal_number){a.mantissa + b.mantissa, exponent};
}

/* x * 2 ** exponent, with a mantissa of 31 bits unless it is zero. */
NN_INLINE nn_signal_number nn_signal_normal(nn_signal_number x, int32_t exponent) {
    const int zeros = __builtin_clz(x.mantissa | 1);
    exponent = x.mantissa ? x.exponent + exponent + 1 - zeros : -2000;
    return (nn_signal_number){x.mantissa << zeros >> 1, exponent};
}

NN_INLINE int32_t nn_signal_log2(const uint16_t *logs, nn_signal_number x) {
    const int zeros = __builtin_clz(x.mantissa | 1);
    const uint32_t fraction = nn_signal_between(logs, x.mantissa << zeros >> 9 & 0x3FFFFF);
    return (x.exponent + 31 - zeros) * 32768 + (int32_t)fraction;
}

NN_INLINE int32_t nn_signal_rounded(nn_signal_number x) {
    if (x.exponent < -32) return 0;
    return (int32_t)(((x.mantissa >> nn_max(-x.exponent - 1, 8)) + 1) >> 1);
}

/* The instruction alone, where there is one: sqrtf also sets errno. */
NN_INLINE float nn_signal_root(float x) {
#if defined(__ARM_FP) && (__ARM_FP & 4) && defined(__thumb2__)
    __asm__("vsqrt.f32 %0, %1" : "=t"(x) : "t"(x));
    return x;
#else
    return __builtin_sqrtf(x);
#endif
}

/* The natural logarithm of a float that is not negative, within 5e-7 before rounding. */
NN_INLINE float nn_signal_log(float x) {
    union { float value; int32_t bits; } number = {x};
    int32_t exponent = 0;
    if (__builtin_expect((uint32_t)number.bits - 0x00800000u >= 0x7F000000u, 0)) {
        if (!(x < 1.0f)) return x; /* infinity, or not a number */
        if (x == 0.0f) return -__builtin_inff();
        number.value = x * 16777216.0f, exponent = -24;
    }
    const int32_t octaves = (number.bits - 0x3F3504F3) >> 23; /* what is left is near to 1 */
    number.bits -= nn_shift_left(octaves, 23);
    const float f = number.value - 1.0f, f2 = f * f; /* a minimax fit, in short chains */
    const float low = -0.50001486f + f * 0.33315545f, middle = -0.24897765f + f * 0.20492571f;
    const float high = -0.18761727f + f * 0.11986407f;
    const float line = (float)(exponent + octaves) * 0.69314718f + f;
    return (line + f2 * low) + (f2 * f2) * (middle + f2 * high);
}

#endif
