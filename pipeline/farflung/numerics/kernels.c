/* The integer codecs of codecs.py, and the outer step of outer.py, each in one pass over a chunk.
 *
 * Every result that reaches a replica equals PyTorch's to the bit. So build it without -ffast-math, and with
 * -ffp-contract=off, which keeps a multiplication and an addition from being fused into one rounding.
 */

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2")))
#define KERNEL __attribute__((target_clones("avx2", "default")))
#else
#define KERNEL
#endif

/* Each kernel is compiled once for each width of code, since only constant loops become vector instructions. */
#define INLINE static inline __attribute__((always_inline))
#define FOR_WIDTH(bits, kernel, ...) \
    ((bits) == 4 ? kernel(4, __VA_ARGS__) : (bits) == 2 ? kernel(2, __VA_ARGS__) : kernel(8, __VA_ARGS__))

#define BLOCK 64
#define PARTS (8 / bits)    /* stretches of a chunk, which share its bytes */
#define RUN (BLOCK / PARTS) /* a stretch may begin in mid-block, but a run never crosses into the next */
#define TILE 16              /* blocks whose scales are decoded together */
#define TERMS 8              /* that are summed in registers */
#define TINY 0x1p-100f
#undef HUGE
#define HUGE 0x1p120f

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* `value` if its magnitude is above `limit` or NaN, else zero. Integers do this without a branch. */
INLINE float above(float value, float limit) {
    return float_of(bits_of(value) & -(uint32_t)((int32_t)(bits_of(value) & 0x7FFFFFFF) > (int32_t)bits_of(limit)));
}

/* Smaller than the stored scale, since a code is read in the top bits of a byte. */
INLINE float scale_of(int bits, const uint8_t *scales, int64_t blocks, int64_t block) {
    float scale = float_of((uint32_t)(scales[block] | (scales[blocks + block] & 0x7F) << 8) << 16);
    return above(scale, TINY) * (1.0f / (1 << (8 - bits)));
}

INLINE int32_t code_of(int bits, uint8_t byte, int part) {
    return (int32_t)((uint32_t)byte << (24 + part * bits)) >> 24 & -(1 << (8 - bits));
}

INLINE float choose_scale(int bits, const float *row) {
    if (bits == 2) {
        float square = 0, magnitude = 0;
#pragma omp simd reduction(+ : square, magnitude)
        for (int i = 0; i < BLOCK; i++) square += row[i] * row[i], magnitude += fabsf(row[i]);
        return square < INFINITY ? square / (magnitude > TINY ? magnitude : TINY) : INFINITY;
    }
    int32_t largest = 0; /* as integers, magnitudes keep their order and a NaN is above them all */
    for (int i = 0; i < BLOCK; i++) {
        int32_t magnitude = (int32_t)(bits_of(row[i]) & 0x7FFFFFFF);
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest >= 0x7F800000 ? INFINITY : float_of((uint32_t)largest) / (float)((1 << (bits - 1)) - 1);
}

/* As DeadZone._scales. The sums are of integers, so their order is free. */
INLINE float dead_zone_scale(int bits, const float *row, float step) {
    int32_t largest = 0, sum = 0, squares = 0;
    for (int i = 0; i < BLOCK; i++) {
        int32_t magnitude = (int32_t)(bits_of(row[i]) & 0x7FFFFFFF);
        largest = magnitude > largest ? magnitude : largest;
    }
    if (largest >= (int32_t)bits_of(HUGE)) return INFINITY;
    if (largest <= (int32_t)bits_of(TINY)) return 0;
    float unit = float_of((uint32_t)largest & 0x7F800000) * 0x1p-10f, inverse = 1.0f / unit;
#pragma omp simd reduction(+ : sum, squares)
    for (int i = 0; i < BLOCK; i++) {
        int32_t units = (int32_t)(fabsf(row[i]) * inverse);
        sum += units, squares += units * units;
    }
    float scale = (float)squares / (float)sum * unit * step, least = float_of((uint32_t)largest) * 0.15625f;
    scale = bits > 2 && least > scale ? least : scale;
    return float_of((bits_of(scale) + 0x200000) & 0xFFC00000);
}

/* With a `step`, the codec has a dead zone, and a value is moved towards zero by `shrink` steps before it is rounded. */
INLINE void encode_as(int bits, float *restrict values, int64_t count, uint8_t *restrict codes, uint8_t *restrict scales,
                      float step, float shrink) {
    int64_t blocks = count / BLOCK, stretch = count / PARTS, at = 0;
    int shift = 8 - bits;
    memset(codes, 0, (size_t)stretch);
    for (int64_t block = 0; block < blocks; block++) { /* a pass of its own, so that no block waits for its divisions */
        const float *row = values + block * BLOCK;
        uint32_t stored = bits_of(above(step ? dead_zone_scale(bits, row, step) : choose_scale(bits, row), TINY)) + 0xFFFF;
        scales[block] = (uint8_t)(stored >> 16);
        scales[blocks + block] = (uint8_t)(stored >> 24);
    }
    for (int64_t block = 0; block < blocks; block++) {
        float *row = values + block * BLOCK, scale = scale_of(8, scales, blocks, block);
        float inverse = scale > 0 ? 1.0f / scale : 0.0f;
        uint8_t placed[BLOCK];
#pragma omp simd
        for (int i = 0; i < BLOCK; i++) {
            /* The addition rounds to an integer, and leaves it in the low bits. */
            int32_t code = (int32_t)(bits_of(row[i] * inverse - copysignf(shrink, row[i]) + 0x1.8p23f) - bits_of(0x1.8p23f));
            if (bits == 2) code = code < -1 ? -1 : code, code = code > 1 ? 1 : code;
            if (bits == 4) code = code < -7 ? -7 : code, code = code > 7 ? 7 : code;
            placed[i] = (uint8_t)(code & ((1 << bits) - 1));
            row[i] -= (float)code * scale;
        }
        for (int run = 0; run < BLOCK; run += 8) { /* eight bytes at a time; no code reaches into the next byte */
            uint64_t word, more;
            memcpy(&word, codes + at, 8), memcpy(&more, placed + run, 8);
            word |= more << shift;
            memcpy(codes + at, &word, 8);
            if ((at += 8) == stretch) at = 0, shift -= bits;
        }
    }
}

/* Leaves the quantisation error in `values`. */
KERNEL void encode(float *values, int64_t count, int bits, uint8_t *codes, uint8_t *scales, float step, float shrink) {
    FOR_WIDTH(bits, encode_as, values, count, codes, scales, step, shrink);
}

typedef struct {
    const uint8_t *codes, *scales;
    const float *factors; /* one a block, or null */
} Term;

/* What the codes of some blocks are multiplied by. */
INLINE void steps_of(int bits, float *restrict steps, Term term, int64_t blocks, int64_t first, int number, float sign) {
    for (int i = 0; i < number; i++) steps[i] = scale_of(bits, term.scales, blocks, first + i);
    for (int i = 0; term.factors && i < number; i++)
        steps[i] = float_of(bits_of(above(steps[i] * term.factors[first + i], TINY / 256)) & 0xFFFFFF00);
    for (int i = 0; i < number; i++) steps[i] *= sign;
}

INLINE void add_one(int bits, float *restrict target, int64_t count, Term term, float sign) {
    const uint8_t *restrict codes = term.codes;
    for (int part = 0; part < PARTS; part++) {
        for (int64_t at = 0, stretch = count / PARTS; at < stretch; at += RUN) {
            float step, *out = target + part * stretch + at;
            steps_of(bits, &step, term, count / BLOCK, (uint64_t)(out - target) / BLOCK, 1, sign);
#pragma omp simd
            for (int i = 0; i < RUN; i++) out[i] += (float)code_of(bits, codes[at + i], part) * step;
        }
    }
}

#ifdef AVX2
/* A whole chunk has a form three to five times as fast, which no compiler finds. */
static int in_tiles(int bits, int64_t count) {
    return count % (PARTS * TILE * BLOCK) == 0 && __builtin_cpu_supports("avx2");
}

/* The values of 64 / PARTS bytes stay in eight registers while every term is added to them. */
INLINE AVX2 void add_run(int bits, float *target, int64_t stretch, int64_t at, const Term *terms, int number,
                         float steps[TERMS][4][TILE]) {
    const __m256i mask = _mm256_set1_epi32(-(1 << (8 - bits)));
    __m256 sums[8];
    for (int i = 0; i < 8; i++) sums[i] = _mm256_loadu_ps(target + i % PARTS * stretch + at + i / PARTS * 8);
    for (int term = 0; term < number; term++) {
        for (int i = 0; i < 8; i++) {
            int part = i % PARTS;
            __m256i code = _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(terms[term].codes + at + i / PARTS * 8)));
            if (part) code = _mm256_srai_epi32(_mm256_slli_epi32(code, 24 + part * bits), 24);
            if (part < PARTS - 1) code &= mask;
            if (i == 0) __builtin_prefetch(terms[term].codes + at + 512); /* too many streams for the CPU to follow */
            sums[i] += _mm256_cvtepi32_ps(code) * steps[term][part][(uint64_t)at / BLOCK % TILE];
        }
    }
    for (int i = 0; i < 8; i++) _mm256_storeu_ps(target + i % PARTS * stretch + at + i / PARTS * 8, sums[i]);
}

INLINE AVX2 void add_tiles_as(int bits, float *target, int64_t count, const Term *terms, int number, float sign) {
    float steps[TERMS][4][TILE];
    for (int64_t start = 0, stretch = count / PARTS; start < stretch; start += TILE * BLOCK) {
        for (int term = 0; term < number; term++)
            for (int part = 0; part < PARTS; part++)
                steps_of(bits, steps[term][part], terms[term], count / BLOCK, (part * stretch + start) / BLOCK, TILE, sign);
        for (int64_t at = start; at < start + TILE * BLOCK; at += RUN) add_run(bits, target, stretch, at, terms, number, steps);
    }
}

static AVX2 void add_tiles(int bits, float *target, int64_t count, const Term *terms, int64_t number, float sign) {
    for (; number > 0; terms += TERMS, number -= TERMS)
        FOR_WIDTH(bits, add_tiles_as, target, count, terms, number < TERMS ? (int)number : TERMS, sign);
}

/* Codes of up to four bits look their squares up in a table. */
INLINE AVX2 void table_squares_as(int bits, float *out, int64_t count, const uint8_t *codes) {
    const __m256i table = _mm256_broadcastsi128_si256(
        bits == 4 ? _mm_setr_epi8(0, 1, 4, 9, 16, 25, 36, 49, 64, 49, 36, 25, 16, 9, 4, 1) : _mm_set1_epi32(0x01040100));
    for (int64_t block = 0, blocks = count / PARTS / BLOCK; block < blocks; block++) {
        const __m256i *bytes = (const __m256i *)(codes + block * BLOCK), nibble = _mm256_set1_epi8(15);
        for (int part = 0; part < PARTS; part++) {
            __m256i sum = _mm256_setzero_si256();
            for (int half = 0; half < 2; half++) {
                __m256i index = _mm256_srli_epi16(_mm256_loadu_si256(bytes + half), 8 - bits - part * bits) & nibble;
                sum = _mm256_add_epi8(sum, _mm256_shuffle_epi8(table, index));
            }
            sum = _mm256_sad_epu8(sum, _mm256_setzero_si256());
            __m128i pair = _mm256_castsi256_si128(sum) + _mm256_extracti128_si256(sum, 1);
            out[part * blocks + block] = (float)(_mm_cvtsi128_si32(pair + _mm_unpackhi_epi64(pair, pair)) << 2 * (8 - bits));
        }
    }
}

static AVX2 void table_squares(int bits, float *out, int64_t count, const uint8_t *codes) {
    bits == 4 ? table_squares_as(4, out, count, codes) : table_squares_as(2, out, count, codes);
}
#endif

/* target += sign * factor * value, for each term in turn. */
KERNEL void add(float *target, int64_t count, int bits, const Term *terms, int64_t number, float sign) {
#ifdef AVX2
    if (in_tiles(bits, count))
        add_tiles(bits, target, count, terms, number, sign);
    else
#endif
        for (int64_t term = 0; term < number; term++) FOR_WIDTH(bits, add_one, target, count, terms[term], sign);
}

INLINE void code_squares(int bits, float *restrict out, int64_t count, const uint8_t *restrict codes) {
    int64_t stretch = count / PARTS;
    memset(out, 0, (size_t)(count / BLOCK) * sizeof *out);
    for (int part = 0; part < PARTS; part++) {
        for (int64_t at = 0; at < stretch; at += RUN) {
            int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
            for (int i = 0; i < RUN; i++) {
                int16_t code = (int8_t)((codes[at + i] << part * bits) & -(1 << (8 - bits)));
                sum += code * code;
            }
            out[(uint64_t)(part * stretch + at) / BLOCK] += (float)sum;
        }
    }
}

/* Each block's sum of squares. */
KERNEL void squares(float *restrict out, int64_t count, int bits, const uint8_t *codes, const uint8_t *restrict scales) {
#ifdef AVX2
    if (bits < 8 && in_tiles(bits, count))
        table_squares(bits, out, count, codes);
    else
#endif
        FOR_WIDTH(bits, code_squares, out, count, codes);
    for (int64_t block = 0, blocks = count / BLOCK; block < blocks; block++) {
        float scale = scale_of(bits, scales, blocks, block);
        out[block] = out[block] * scale * scale;
    }
}

KERNEL void value_squares(float *restrict out, int64_t count, const float *restrict values) {
    for (int64_t block = 0; block < count / BLOCK; block++, values += BLOCK) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < BLOCK; i++) sum += values[i] * values[i];
        out[block] = sum;
    }
}

/* One Nesterov step, for `changes` times a gain a block, subtracted from `residual`. */
KERNEL void nesterov(float *restrict residual, int64_t count, float *restrict momentum, const float *restrict changes,
                     const float *restrict gains, float lr, float mu) {
    for (int64_t block = 0; block < count / BLOCK; block++) {
        for (int64_t i = block * BLOCK; i < (block + 1) * BLOCK; i++) {
            float change = changes[i] * gains[block], moved = above(momentum[i] * mu + change, TINY);
            momentum[i] = moved;
            residual[i] -= (moved * mu + change) * lr;
        }
    }
}

/* For each block, the sum of its words times `weights`, which wraps around. */
KERNEL void block_sums(const uint32_t *restrict words, int64_t count, const uint32_t *restrict weights,
                       uint64_t *restrict out) {
    for (int64_t block = 0; block < count / BLOCK; block++, words += BLOCK) {
        uint64_t sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < BLOCK; i++) sum += (uint64_t)words[i] * weights[i];
        out[block] = sum;
    }
}
