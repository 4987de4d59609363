// Q8_0 weights times float32 inputs, with AVX-512 VNNI.
//
// Each lane of a vector stands for one row of weights. A block of 16 rows is turned that way in registers, once for
// all tokens, so the weights stay as the file has them, and a token adds only 11 instructions for 512 products.
// A result is the same sum in the same order whatever the batch's size and the number of threads.

#include "kernels.h"

enum {
    BLOCK = 32,  // Weights that share a scale. A float16 scale and that many bytes make a block.
    BLOCK_BYTES = 2 + BLOCK,
    ABREAST = 4,
    MOST_TOKENS = 64,  // In one sweep over the weights.
    MOST_BLOCKS = 16384,
};

struct input_block {
    int32_t quads[BLOCK / 4];
    int32_t offset;  // VNNI needs unsigned weights. This takes back the 128 that is added to each.
    float scale;
};

// Each thread rounds the inputs that it needs by itself, which is quicker than waiting for the others.
static _Thread_local struct input_block input_blocks[MOST_BLOCKS];

// As ggml rounds them, so that the products are the same integers.
static inline void quantize(const float *values, struct input_block *block) {
    __m512 low = _mm512_loadu_ps(values), high = _mm512_loadu_ps(values + LANES);
    float largest = _mm512_reduce_max_ps(_mm512_max_ps(_mm512_abs_ps(low), _mm512_abs_ps(high)));
    __m512 factor = _mm512_set1_ps(largest ? 127 / largest : 0);
    __m512i first = _mm512_cvtps_epi32(low * factor), second = _mm512_cvtps_epi32(high * factor);
    _mm_storeu_si128((__m128i *)block->quads, _mm512_cvtsepi32_epi8(first));
    _mm_storeu_si128((__m128i *)block->quads + 1, _mm512_cvtsepi32_epi8(second));
    block->offset = -128 * _mm512_reduce_add_epi32(_mm512_add_epi32(first, second));
    block->scale = _cvtsh_ss(_cvtss_sh(largest / 127, _MM_FROUND_TO_NEAREST_INT));
}

// One block of each of 16 rows. Lane r of quads[q] holds bytes 4q to 4q + 3 of row r.
struct weight_block {
    __m512i quads[8];
    __m512 scales;
};

static inline __m512i two_rows(const char *block, size_t apart) {
    __m512i low = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)(block + 2)));
    __m512i both = _mm512_inserti64x4(low, _mm256_loadu_si256((const __m256i *)(block + 2 + apart)), 1);
    return _mm512_xor_si512(both, _mm512_set1_epi8(-128));
}

static inline __m128i two_scales(const char *block, size_t apart) {
    __m128i low = _mm_loadu_si128((const __m128i *)block), high = _mm_loadu_si128((const __m128i *)(block + apart));
    return _mm_unpacklo_epi16(low, high);
}

static inline struct weight_block transpose(const char *block, size_t stride) {
    __m512i fours[2][4];
    __m128i scales[2];
    UNROLLED for (int half = 0; half < 2; half++) {
        __m512i rows[4];
        __m128i pairs[4];
        UNROLLED for (int i = 0; i < 4; i++, block += stride) {
            __asm__("" : "+r"(block));  // Or the compiler keeps 16 pointers, and spills most of them.
            rows[i] = two_rows(block, 4 * stride);
            pairs[i] = two_scales(block, 4 * stride);
        }
        block += 4 * stride;
        __m512i a = _mm512_unpacklo_epi32(rows[0], rows[1]), b = _mm512_unpacklo_epi32(rows[2], rows[3]);
        __m512i c = _mm512_unpackhi_epi32(rows[0], rows[1]), d = _mm512_unpackhi_epi32(rows[2], rows[3]);
        fours[half][0] = _mm512_unpacklo_epi64(a, b);
        fours[half][1] = _mm512_unpackhi_epi64(a, b);
        fours[half][2] = _mm512_unpacklo_epi64(c, d);
        fours[half][3] = _mm512_unpackhi_epi64(c, d);
        __m128i even = _mm_unpacklo_epi16(pairs[0], pairs[2]), odd = _mm_unpacklo_epi16(pairs[1], pairs[3]);
        scales[half] = _mm_unpacklo_epi16(even, odd);
    }
    struct weight_block turned = {.scales = _mm512_cvtph_ps(_mm256_set_m128i(scales[1], scales[0]))};
    UNROLLED for (int i = 0; i < 4; i++) {
        turned.quads[i] = _mm512_shuffle_i32x4(fours[0][i], fours[1][i], _MM_SHUFFLE(2, 0, 2, 0));
        turned.quads[i + 4] = _mm512_shuffle_i32x4(fours[0][i], fours[1][i], _MM_SHUFFLE(3, 1, 3, 1));
    }
    return turned;
}

// A token's steps each wait for the last, so several tokens go side by side.
SPECIALIZED void accumulate(const struct weight_block *weights, const struct input_block *input, int count,
                            __m512 *sums) {
    __m512i dots[ABREAST];
    UNROLLED for (int i = 0; i < count; i++) dots[i] = _mm512_set1_epi32(input[i].offset);
    UNROLLED for (int q = 0; q < 8; q++)
        UNROLLED for (int i = 0; i < count; i++)
            // GCC 12 gives the intrinsic's broadcast an instruction of its own, which costs up to a fifth.
            __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(dots[i]) : "v"(weights->quads[q]), "m"(input[i].quads[q]));
    UNROLLED for (int i = 0; i < count; i++)
        sums[i] = _mm512_fmadd_ps(_mm512_cvtepi32_ps(dots[i]), weights->scales * input[i].scale, sums[i]);
}

// 16 rows of weights times `count` tokens, whose blocks are in the order in which they are needed.
static void sweep(const char *rows, const char *next, int64_t blocks, const struct input_block *input, int64_t count,
                  __m512 *sums) {
    size_t stride = blocks * BLOCK_BYTES;
    for (int64_t token = 0; token < count; token++) sums[token] = _mm512_setzero_ps();
    for (int64_t block = 0; block < blocks; block++, input += count) {
        // Processors do not follow 16 short streams. The next rows are one long one, fetched at the pace of these.
        prefetch(next + block * LANES * BLOCK_BYTES, LANES * BLOCK_BYTES);

        struct weight_block weights = transpose(rows + block * BLOCK_BYTES, stride);
        int64_t token = 0;
        for (; token + ABREAST <= count; token += ABREAST) accumulate(&weights, input + token, ABREAST, sums + token);
        for (; token < count; token++) accumulate(&weights, input + token, 1, sums + token);
    }
}

// Passes repeat, so a thread remembers where it went on to from each place. A wrong guess only wastes a prefetch.
static const char *likely_successor(const char *place) {
    static _Thread_local const char *successors[1 << 12], **latest;
    if (latest) *latest = place;
    latest = &successors[(uintptr_t)place * 0x9E3779B97F4A7C15 >> (64 - 12)];
    return *latest ? *latest : place;
}

static bool can_multiply(const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0], *inputs = node->src[1];
    const int64_t *shape = weights->ne;
    // `extra` is set where ggml has rearranged the weights for a kernel of its own, such as AMX's.
    return weights->type == GGML_TYPE_Q8_0 && !weights->extra && is_packed(weights, BLOCK, BLOCK_BYTES) &&
           shape[0] <= MOST_BLOCKS * BLOCK && shape[1] % LANES == 0 && shape[2] * shape[3] == 1 &&
           inputs->type == GGML_TYPE_F32 && is_packed(inputs, 1, sizeof(float)) && is_packed(node, 1, sizeof(float)) &&
           node->op_params[1] == GGML_HINT_NONE;
}

// The work is each panel of 16 rows for each group of tokens, and each thread takes one stretch of it.
static void multiply(struct ggml_tensor *node, int thread, int threads, void *unused) {
    const struct ggml_tensor *weights = node->src[0], *inputs = node->src[1];
    int64_t width = weights->ne[0], blocks = width / BLOCK, height = weights->ne[1], panels = height / LANES;
    int64_t tokens = node->ne[1] * node->ne[2] * node->ne[3];
    int64_t most = least(MOST_TOKENS, MOST_BLOCKS / blocks), groups = (tokens + most - 1) / most;
    int64_t start = groups * panels * thread / threads, end = groups * panels * (thread + 1) / threads;
    if (start == end) return;

    size_t panel_bytes = LANES * weights->nb[1];
    const char *opening = element(weights, start % panels * LANES, 0, 0), *successor = likely_successor(opening);
    prefetch(opening, panel_bytes);
    struct input_block *rounded = input_blocks;
    __m512 sums[MOST_TOKENS];
    while (start < end) {
        int64_t group = start / panels, first = tokens * group / groups, count = tokens * (group + 1) / groups - first;
        const float *values = (const float *)inputs->data + first * width;
        for (int64_t token = 0; token < count; token++)
            for (int64_t block = 0; block < blocks; block++, values += BLOCK)
                quantize(values, &rounded[block * count + token]);

        for (; start < least(end, (group + 1) * panels); start++) {
            int64_t row = (start - group * panels) * LANES;
            const char *rows = element(weights, row, 0, 0);
            sweep(rows, start + 1 < end ? rows + panel_bytes : successor, blocks, rounded, count, sums);
            float *results = (float *)node->data + first * height + row;
            for (int64_t token = 0; token < count; token++) _mm512_storeu_ps(results + token * height, sums[token]);
        }
    }
}
