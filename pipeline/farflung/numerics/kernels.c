/* The int4 codec of codecs.py, and the outer step of outer.py, each in one pass over a chunk.
 *
 * Every result that reaches a replica equals PyTorch's to the bit. So build it without -ffast-math, and with
 * -ffp-contract=off, which keeps a multiplication and an addition from being fused into one rounding.
 */

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define KERNEL __attribute__((target_clones("avx2", "default")))
#else
#define KERNEL
#endif

#define BLOCK 64
#define RUN 32 /* a chunk's second half lies in the low bits of its bytes, and may begin in mid-block */
#define TINY 0x1p-100f

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A sixteenth of the stored scale, since a code is read in the top bits of a byte. */
static inline float scale_of(const uint8_t *scales, int64_t blocks, int64_t block) {
    float scale = float_of((uint32_t)(scales[block] | (scales[blocks + block] & 0x7F) << 8) << 16);
    return scale <= TINY ? 0.0f : scale * 0.0625f;
}

/* Leaves the quantisation error in `values`. */
KERNEL void encode(float *restrict values, int64_t count, uint8_t *restrict codes, uint8_t *restrict scales) {
    int64_t blocks = count / BLOCK, half = count / 2;
    for (int64_t block = 0; block < blocks; block++) {
        float *row = values + block * BLOCK;
        int32_t largest = 0; /* as integers, magnitudes keep their order and a NaN is above them all */
        for (int i = 0; i < BLOCK; i++) {
            int32_t magnitude = (int32_t)(bits_of(row[i]) & 0x7FFFFFFF);
            largest = magnitude > largest ? magnitude : largest;
        }
        float scale = largest >= 0x7F800000 ? INFINITY : float_of((uint32_t)largest) / 7.0f;
        uint32_t bits = scale <= TINY ? 0 : (bits_of(scale) + 0xFFFF) & 0xFFFF0000;
        scales[block] = (uint8_t)(bits >> 16);
        scales[blocks + block] = (uint8_t)(bits >> 24);
        scale = float_of(bits);
        float inverse = bits ? 1.0f / scale : 0.0f;
        uint8_t nibbles[BLOCK];
        for (int i = 0; i < BLOCK; i++) {
            float shifted = row[i] * inverse + 0x1.8p23f; /* rounds to an integer, left in the low bits */
            nibbles[i] = (uint8_t)(bits_of(shifted) & 15);
            row[i] -= (shifted - 0x1.8p23f) * scale;
        }
        for (int run = 0; run < BLOCK; run += RUN) {
            int64_t at = block * BLOCK + run;
            if (at < half)
                for (int i = 0; i < RUN; i++) codes[at + i] = (uint8_t)(nibbles[run + i] << 4);
            else
                for (int i = 0; i < RUN; i++) codes[at - half + i] |= nibbles[run + i];
        }
    }
}

/* target += sign * factor * value, with one factor a block, or none. */
KERNEL void add(float *restrict target, int64_t count, const uint8_t *restrict codes, const uint8_t *restrict scales,
                const float *restrict factors, float sign) {
    int64_t blocks = count / BLOCK, half = count / 2;
    for (int64_t at = 0; at < half; at += RUN) {
        float pair[2];
        for (int part = 0; part < 2; part++) {
            int64_t block = (at + part * half) / BLOCK;
            float scale = scale_of(scales, blocks, block);
            if (factors) {
                scale *= factors[block];
                scale = scale <= TINY / 256 ? 0.0f : float_of(bits_of(scale) & 0xFFFFFF00);
            }
            pair[part] = sign * scale;
        }
        float *restrict first = target + at, *restrict second = target + half + at;
        for (int i = 0; i < RUN; i++) {
            int32_t byte = (int8_t)codes[at + i];
            first[i] += (float)(byte & ~15) * pair[0];
            second[i] += (float)((int32_t)((uint32_t)byte << 28) >> 24) * pair[1];
        }
    }
}

/* Each block's sum of squares. */
KERNEL void squares(float *restrict out, int64_t count, const uint8_t *restrict codes, const uint8_t *restrict scales) {
    int64_t blocks = count / BLOCK, half = count / 2;
    memset(out, 0, (size_t)blocks * sizeof *out);
    for (int64_t at = 0; at < half; at += RUN) {
        int32_t first = 0, second = 0;
        for (int i = 0; i < RUN; i++) {
            int16_t high = (int8_t)(codes[at + i] & 0xF0), low = (int8_t)(codes[at + i] << 4);
            first += high * high;
            second += low * low;
        }
        out[at / BLOCK] += (float)first;
        out[(at + half) / BLOCK] += (float)second;
    }
    for (int64_t block = 0; block < blocks; block++) {
        float scale = scale_of(scales, blocks, block);
        out[block] = out[block] * scale * scale;
    }
}

/* One Nesterov step, for `changes` times a gain a block, subtracted from `residual`. */
KERNEL void nesterov(float *restrict residual, int64_t count, float *restrict momentum, const float *restrict changes,
                     const float *restrict gains, float lr, float mu) {
    for (int64_t block = 0; block < count / BLOCK; block++) {
        for (int64_t i = block * BLOCK; i < (block + 1) * BLOCK; i++) {
            float change = changes[i] * gains[block], moved = momentum[i] * mu + change;
            moved = float_of(bits_of(moved) & -(uint32_t)((int32_t)(bits_of(moved) & 0x7FFFFFFF) > (int32_t)bits_of(TINY)));
            momentum[i] = moved;
            residual[i] -= (moved * mu + change) * lr;
        }
    }
}
