// Vector types and the operations on them.
//
// Only the headers in isa/ use intrinsics. There is one for each instruction set, and each defines the same names:
//
//   LANES                       floats in a vector
//   QUANT_TILE, FLOAT_TILE      tile width of each GEMM micro-kernel: the tokens whose sums fit in registers
//   DIRECT_TILE                 up to this many tokens multiply quantized weights as those are unpacked
//   SIGNED_ZERO_POINT           what `dot_quads` needs added to signed weights. If not 0, it takes any unsigned byte.
//   vfloat, vint, vuint         vectors of float, int32_t and uint32_t
//   fmadd, vmax, round_to_ints  a × b + c, the maximum, and the nearest integer, in each lane
//   reduce_max, reduce_sum      across the lanes
//   load_f16, load_i8           LANES float16 or int8 values, as floats
//   split_f16                   the low and the high float16 of each 32-bit lane, as floats
//   pack_block, sum_16_bytes    for quantizing inputs
//   unmasked_bits               a bit for each of 16 float16 values that is not -inf
//   lookup_bytes                replaces each byte, which is below 16, with that entry of a table
//   lookup_pairs                replaces each 16 bits with that entry of a table
//   transpose_16, transpose_32  that many bytes from each of LANES rows: lane r of vector q is quad q of row r
//   initial_dots                an offset, or 0, in every lane
//   dot_quads                   integer dot products of a panel of weights with a tile of tokens
//   spin_pause                  the processor's hint for a spin-wait loop

#pragma once

#include "common.h"

enum { F16_MINUS_INFINITY = 0xFC00 };

#if defined(__AVX512VNNI__)
#include "isa/avx512.h"
#elif defined(__AVX2__)
#include "isa/avx2.h"
#else
#include "isa/neon.h"
#endif

enum { PANEL_ROWS = PANEL_VECTORS * LANES };

static inline vfloat splat(float value) { return value - (vfloat){0}; }
static inline vfloat to_floats(vint values) { return __builtin_convertvector(values, vfloat); }
static inline vfloat vabs(vfloat values) { return (vfloat)((vuint)values & 0x7FFFFFFF); }

static inline vfloat load(const float *from) {
    vfloat values;
    memcpy(&values, from, sizeof values);
    return values;
}

static inline void store(float *to, vfloat values) { memcpy(to, &values, sizeof values); }

// Return byte or nibble `index` of each lane, as a float.
static inline vfloat unsigned_byte(vuint values, int index) { return to_floats((vint)(values >> 8 * index & 0xFF)); }
static inline vfloat signed_byte(vuint values, int index) { return to_floats((vint)(values << 8 * (3 - index)) >> 24); }
static inline vfloat unsigned_nibble(vuint values, int index) { return to_floats((vint)(values >> 4 * index & 15)); }

// Returns exp(x) for x ≤ 0, to about 2e-7: a power of two, times a Taylor series for the remainder.
static inline vfloat vexp(vfloat x) {
    // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
    const float magic = 0x1.8p23f + 127;
    vfloat rounded = fmadd(x, splat(1.44269504f), splat(magic));
    vfloat remainder = fmadd(rounded - magic, splat(-0.693147181f), x), series = splat(1.0f / 720);
    static const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    UNROLLED for (int i = 0; i < 6; i++) series = fmadd(series, remainder, splat(terms[i]));
    vint underflows = x < -60;  // Products of smaller values could be denormal, which is slow.
    return (vfloat)((vint)(series * (vfloat)((vuint)rounded << 23)) & ~underflows);
}

static inline vfloat vtanh(vfloat x) {
    vfloat power = vexp(vabs(x) * -2);
    return (vfloat)((vuint)((1 - power) / (1 + power)) | ((vuint)x & 0x80000000));
}
