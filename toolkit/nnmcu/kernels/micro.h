
/* ---- TFLite Micro's Signal operators. These mirror ops/micro_fft.py and ops/micro_signal.py. */
#ifndef NNMCU_MICRO_H
#define NNMCU_MICRO_H

/* Complex numbers whose parts are `scalar` in memory, and `wide` in products. */
#define NN_MICRO_NUMBERS(T, scalar, wide, bits)                                                    \
    typedef struct { int32_t re, im; } T;                                                          \
    NN_INLINE T T##_of(wide re, wide im) { return (T){(scalar)re, (scalar)im}; }                   \
    NN_INLINE T T##_load(const scalar *from) { return (T){from[0], from[1]}; }                     \
    NN_INLINE void T##_store(scalar *to, T a) { to[0] = (scalar)a.re, to[1] = (scalar)a.im; }      \
    NN_INLINE T T##_rounded(wide re, wide im) {                                                    \
        return T##_of((re + ((wide)1 << (bits - 1))) >> bits, (im + ((wide)1 << (bits - 1))) >> bits); \
    }                                                                                              \
    NN_INLINE T T##_add(T a, T b) { return T##_of((wide)a.re + b.re, (wide)a.im + b.im); }         \
    NN_INLINE T T##_sub(T a, T b) { return T##_of((wide)a.re - b.re, (wide)a.im - b.im); }         \
    NN_INLINE T T##_plus_i(T a, T b) { return T##_of((wide)a.re - b.im, (wide)a.im + b.re); }      \
    NN_INLINE T T##_minus_i(T a, T b) { return T##_of((wide)a.re + b.im, (wide)a.im - b.re); }     \
    NN_INLINE T T##_halved(T a) { return (T){a.re >> 1, a.im >> 1}; }                              \
    NN_INLINE T T##_conjugate(T a) { return T##_of(a.re, -(wide)a.im); }                           \
    NN_INLINE T T##_scaled(T a, int32_t k) { return T##_rounded((wide)a.re * k, (wide)a.im * k); } \
    NN_INLINE T T##_mul(T a, T b) {                                                                \
        return T##_rounded((wide)a.re * b.re - (wide)a.im * b.im,                                  \
                           (wide)a.re * b.im + (wide)a.im * b.re);                                 \
    }                                                                                              \
    NN_INLINE T T##_half_sum(T a, T b) {                                                           \
        return T##_of(((wide)a.re + b.re) >> 1, ((wide)a.im + b.im) >> 1);                         \
    }                                                                                              \
    NN_INLINE T T##_half_difference(T a, T b) {                                                    \
        return T##_of(((wide)a.re - b.re) >> 1, ((wide)b.im - a.im) >> 1);                         \
    }

NN_MICRO_NUMBERS(nn_micro_int32, int32_t, int64_t, 31)

#if defined(__ARM_FEATURE_DSP) && defined(__thumb2__) /* both parts in one register */
typedef uint32_t nn_micro_int16;

#define NN_MICRO_PAIRWISE(name, instruction)                                                       \
    NN_INLINE uint32_t nn_micro_int16_##name(uint32_t a, uint32_t b) {                             \
        __asm__(instruction : "=r"(a) : "r"(a), "r"(b));                                           \
        return a;                                                                                  \
    }
#define NN_MICRO_PRODUCT(name, instruction)                                                        \
    NN_INLINE uint32_t nn_micro_##name(uint32_t a, uint32_t b) {                                   \
        __asm__(instruction " %0, %1, %2, %3" : "=r"(a) : "r"(a), "r"(b), "r"(0x4000));            \
        return a;                                                                                  \
    }
NN_MICRO_PAIRWISE(add, "sadd16 %0, %1, %2")
NN_MICRO_PAIRWISE(sub, "ssub16 %0, %1, %2")
NN_MICRO_PAIRWISE(plus_i, "sasx %0, %1, %2")
NN_MICRO_PAIRWISE(minus_i, "ssax %0, %1, %2")
NN_MICRO_PAIRWISE(half_sum, "shadd16 %0, %1, %2")
NN_MICRO_PAIRWISE(half_sub, "shsub16 %0, %1, %2")
NN_MICRO_PAIRWISE(join, "pkhbt %0, %1, %2")
NN_MICRO_PAIRWISE(join_doubled, "pkhbt %0, %1, %2, lsl #1")
NN_MICRO_PRODUCT(real_product, "smlsd")
NN_MICRO_PRODUCT(imaginary_product, "smladx")
NN_MICRO_PRODUCT(low_product, "smlabb")
NN_MICRO_PRODUCT(high_product, "smlatb")

NN_INLINE uint32_t nn_micro_int16_load(const int16_t *from) { return nn_load4(from); }
NN_INLINE void nn_micro_int16_store(int16_t *to, uint32_t a) { nn_store4(to, a); }
NN_INLINE uint32_t nn_micro_int16_halved(uint32_t a) { return nn_micro_int16_half_sum(a, 0); }
NN_INLINE uint32_t nn_micro_int16_conjugate(uint32_t a) {
    return nn_micro_int16_join(a, nn_micro_int16_sub(0, a));
}
NN_INLINE uint32_t nn_micro_int16_scaled(uint32_t a, int32_t k) {
    const uint32_t low = nn_micro_low_product(a, (uint32_t)k) >> 15;
    return nn_micro_int16_join_doubled(low, nn_micro_high_product(a, (uint32_t)k));
}
NN_INLINE uint32_t nn_micro_int16_mul(uint32_t a, uint32_t b) {
    return nn_micro_int16_join_doubled(nn_micro_real_product(a, b) >> 15, nn_micro_imaginary_product(a, b));
}
NN_INLINE uint32_t nn_micro_int16_half_difference(uint32_t a, uint32_t b) {
    return nn_micro_int16_join(nn_micro_int16_half_sub(a, b), nn_micro_int16_half_sub(b, a));
}
#else
NN_MICRO_NUMBERS(nn_micro_int16, int16_t, int32_t, 15)
#endif

NN_INLINE uint64_t nn_micro_product(uint32_t a, uint32_t b) { return (uint64_t)a * b; }

/* The nearest square root that fits half the bits of x, which has 32 or 64. */
NN_SHARED uint32_t nn_micro_root(uint32_t low, uint32_t high) {
    uint64_t rest = (uint64_t)high << 32 | low, root = 0;
    const int top = high ? 63 - __builtin_clz(high) : 31 - __builtin_clz(low | 1);
    for (uint64_t bit = (uint64_t)1 << (top & ~1); bit; bit >>= 2) {
        const uint64_t trial = root | bit;
        root >>= 1;
        if (rest >= trial) rest -= trial, root |= bit;
    }
    return (uint32_t)root + (rest > root && root != (high ? 0xFFFFFFFFu : 0xFFFFu));
}

NN_INLINE int32_t nn_micro_gain(const int16_t *curve, uint32_t noise) {
    if (noise <= 2) return curve[noise];
    const int zeros = __builtin_clz(noise);
    const int32_t fraction = (int32_t)(noise << zeros >> 21 & 0x3FF);
    const int16_t *parabola = curve + 122 - 4 * zeros;
    const int32_t slope = (parabola[2] * fraction >> 5) + parabola[1] * 32;
    return (int16_t)(parabola[0] + ((int32_t)((uint32_t)slope * (uint32_t)fraction + 16384) >> 15));
}

/* In Q16.16, for an x that is not zero. */
NN_INLINE uint32_t nn_micro_log2(const uint16_t *corrections, uint32_t x) {
    const int zeros = __builtin_clz(x);
    const int32_t fraction = (int32_t)(x << zeros >> 15 & 0xFFFF);
    const uint16_t *pair = corrections + (fraction >> 9);
    const int32_t correction = pair[0] + ((pair[1] - pair[0]) * (fraction & 511) >> 16);
    return (uint32_t)((31 - zeros) * 65536 + fraction + correction);
}

#endif
