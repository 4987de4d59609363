// NEON with the dot-product extension. simd.h says what each name does.

#include <arm_neon.h>

enum { LANES = 4, QUANT_TILE = 4, DIRECT_TILE = 0, FLOAT_TILE = 8, SIGNED_ZERO_POINT = 0 };

typedef float vfloat __attribute__((vector_size(16)));
typedef int32_t vint __attribute__((vector_size(16)));
typedef uint32_t vuint __attribute__((vector_size(16)));

static inline vfloat fmadd(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }
static inline vfloat vmax(vfloat a, vfloat b) { return vmaxq_f32(a, b); }
static inline float reduce_max(vfloat values) { return vmaxvq_f32(values); }
static inline float reduce_sum(vfloat values) { return vaddvq_f32(values); }
static inline vint round_to_ints(vfloat values) { return vcvtnq_s32_f32(values); }
static inline vfloat load_f16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
static inline int32_t sum_16_bytes(const void *bytes) { return vaddlvq_s8(vld1q_s8(bytes)); }
static inline void spin_pause(void) { __asm__ volatile("yield"); }

static inline vfloat load_i8(const void *from) {
    uint32_t quad;
    memcpy(&quad, from, sizeof quad);
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(quad)))));
}

static inline void split_f16(vuint pairs, vfloat *low, vfloat *high) {
    *low = vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(pairs)));
    *high = vcvt_f32_f16(vreinterpret_f16_u16(vshrn_n_u32(pairs, 16)));
}

static inline void pack_block(const vint *values, void *bytes) {
    UNROLLED for (int i = 0; i < 4; i++)
        vst1_s8((int8_t *)bytes + 8 * i, vqmovn_s16(vqmovn_high_s32(vqmovn_s32(values[2 * i]), values[2 * i + 1])));
}

static inline uint16_t unmasked_bits(const void *halves) {
    static const uint16_t bits[] = {1, 2, 4, 8, 16, 32, 64, 128};
    unsigned masked = 0;
    UNROLLED for (int i = 0; i < 2; i++) {
        uint16x8_t values = vreinterpretq_u16_u8(vld1q_u8((const uint8_t *)halves + 16 * i));
        masked |= vaddvq_u16(vandq_u16(vceqq_u16(values, vdupq_n_u16(F16_MINUS_INFINITY)), vld1q_u16(bits))) << 8 * i;
    }
    return ~masked;
}

static inline vuint lookup_bytes(const uint8_t *table, vuint indices) {
    return (vuint)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

ALWAYS_INLINE vuint lookup_pairs(const uint16_t *table, int entries, vuint indices) {
    uint16x8_t halves = vreinterpretq_u16_u32(indices);
    UNROLLED for (int i = 0; i < 8; i++) halves[i] = table[halves[i]];
    return vreinterpretq_u32_u16(halves);
}

ALWAYS_INLINE void transpose_16(const char *const *rows, size_t offset, vuint *quads) {
    uint32x4_t loaded[4];
    UNROLLED for (int i = 0; i < 4; i++) loaded[i] = (uint32x4_t)vld1q_u8((const uint8_t *)rows[i] + offset);
    uint32x4x2_t even = vzipq_u32(loaded[0], loaded[2]), odd = vzipq_u32(loaded[1], loaded[3]);
    UNROLLED for (int i = 0; i < 2; i++) {
        quads[2 * i] = vzip1q_u32(even.val[i], odd.val[i]);
        quads[2 * i + 1] = vzip2q_u32(even.val[i], odd.val[i]);
    }
}

ALWAYS_INLINE void transpose_32(const char *const *rows, size_t offset, vuint *quads) {
    transpose_16(rows, offset, quads);
    transpose_16(rows, offset + 16, quads + 4);
}

ALWAYS_INLINE vint initial_dots(bool has_offset, const int32_t *offset) {
    return (vint){0} + (has_offset ? *offset : 0);
}

// `sdot` takes signed bytes on both sides. Weights of fewer than eight bits are the same either way.
ALWAYS_INLINE void dot_quads(const vuint *const *weights, int vectors, const int32_t *const *inputs, int tokens,
                             int quads, int max_level, vint (*dots)[PANEL_VECTORS]) {
    UNROLLED for (int q = 0; q < quads; q += 4)
        UNROLLED for (int t = 0; t < tokens; t++) {
            int8x16_t input = vld1q_s8((const int8_t *)(inputs[t] + q));
            UNROLLED for (int v = 0; v < vectors; v++) {
                dots[t][v] = vdotq_laneq_s32(dots[t][v], (int8x16_t)weights[v][q], input, 0);
                dots[t][v] = vdotq_laneq_s32(dots[t][v], (int8x16_t)weights[v][q + 1], input, 1);
                dots[t][v] = vdotq_laneq_s32(dots[t][v], (int8x16_t)weights[v][q + 2], input, 2);
                dots[t][v] = vdotq_laneq_s32(dots[t][v], (int8x16_t)weights[v][q + 3], input, 3);
            }
        }
}
