// Q8_0 weights times float32 inputs, with AVX-512 VNNI.
//
// Each lane of a vector stands for one row of weights. A block of 16 rows is turned that way in registers, once for
// all tokens, so the weights stay as the file has them, and a token adds only 11 instructions for 512 products.
// A result is the same sum in the same order whatever the batch's size and the number of threads.

#include "kernels.h"

enum {
    BLOCK = 32,  // Weights that share a scale. A float16 scale and that many bytes make a block.
    BLOCK_BYTES = 2 + BLOCK,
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

static inline __m512i two_rows(const char *bytes, size_t apart) {
    __m512i low = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)bytes));
    __m512i both = _mm512_inserti64x4(low, _mm256_loadu_si256((const __m256i *)(bytes + apart)), 1);
    return _mm512_xor_si512(both, _mm512_set1_epi8(-128));
}

// Afterwards, lane r of quads[q] holds bytes 4q to 4q + 3 of row r.
static inline void transpose(const char *bytes, size_t stride, __m512i quads[8]) {
    __m512i fours[2][4];
    UNROLLED for (int half = 0; half < 2; half++) {
        __m512i rows[4];
        UNROLLED for (int i = 0; i < 4; i++) rows[i] = two_rows(bytes + (8 * half + i) * stride, 4 * stride);
        __m512i a = _mm512_unpacklo_epi32(rows[0], rows[1]), b = _mm512_unpacklo_epi32(rows[2], rows[3]);
        __m512i c = _mm512_unpackhi_epi32(rows[0], rows[1]), d = _mm512_unpackhi_epi32(rows[2], rows[3]);
        fours[half][0] = _mm512_unpacklo_epi64(a, b);
        fours[half][1] = _mm512_unpackhi_epi64(a, b);
        fours[half][2] = _mm512_unpacklo_epi64(c, d);
        fours[half][3] = _mm512_unpackhi_epi64(c, d);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        quads[i] = _mm512_shuffle_i32x4(fours[0][i], fours[1][i], _MM_SHUFFLE(2, 0, 2, 0));
        quads[i + 4] = _mm512_shuffle_i32x4(fours[0][i], fours[1][i], _MM_SHUFFLE(3, 1, 3, 1));
    }
}

// 16 rows of weights times `count` tokens, whose blocks are in the order in which they are needed.
static void sweep(const char *rows, int64_t blocks, const struct input_block *input, int64_t count, __m512 *sums) {
    size_t stride = blocks * BLOCK_BYTES;
    for (int64_t token = 0; token < count; token++) sums[token] = _mm512_setzero_ps();
    for (int64_t block = 0; block < blocks; block++) {
        // Processors do not follow 16 short streams. The next rows are one long one, fetched at the pace of these.
        const char *ahead = rows + LANES * (stride + block * BLOCK_BYTES);
        UNROLLED for (int line = 0; line < LANES * BLOCK_BYTES; line += CACHE_LINE)
            _mm_prefetch(ahead + line, _MM_HINT_T1);

        const char *first = rows + block * BLOCK_BYTES;
        __m512i quads[8];
        transpose(first + 2, stride, quads);
        __m256i halves;
        UNROLLED for (int row = 0; row < LANES; row++) ((half_t *)&halves)[row] = *(const half_t *)(first + row * stride);
        __m512 scales = _mm512_cvtph_ps(halves);

        for (int64_t token = 0; token < count; token++, input++) {
            __m512i dot = _mm512_set1_epi32(input->offset);
            UNROLLED for (int q = 0; q < 8; q++) dot = _mm512_dpbusd_epi32(dot, quads[q], _mm512_set1_epi32(input->quads[q]));
            sums[token] = _mm512_fmadd_ps(_mm512_cvtepi32_ps(dot), scales * input->scale, sums[token]);
        }
    }
}

static bool can_multiply(const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0], *inputs = node->src[1];
    // `extra` is set where ggml has rearranged the weights for a kernel of its own, such as AMX's.
    return weights->type == GGML_TYPE_Q8_0 && !weights->extra && is_packed(weights, BLOCK, BLOCK_BYTES) &&
           weights->ne[0] <= MOST_BLOCKS * BLOCK && weights->ne[1] % LANES == 0 && weights->ne[2] * weights->ne[3] == 1 &&
           inputs->type == GGML_TYPE_F32 && is_packed(inputs, 1, sizeof(float)) && is_packed(node, 1, sizeof(float)) &&
           node->op_params[1] == GGML_HINT_NONE;
}

static void multiply(struct ggml_tensor *node, int thread, int threads, void *unused) {
    const struct ggml_tensor *weights = node->src[0], *inputs = node->src[1];
    int64_t width = weights->ne[0], blocks = width / BLOCK, height = weights->ne[1], panels = height / LANES;
    int64_t tokens = node->ne[1] * node->ne[2] * node->ne[3];
    int64_t most = least(MOST_TOKENS, MOST_BLOCKS / blocks), groups = (tokens + most - 1) / most;
    struct input_block *rounded = input_blocks;
    __m512 sums[MOST_TOKENS];

    int64_t start = groups * panels * thread / threads, end = groups * panels * (thread + 1) / threads;
    while (start < end) {
        int64_t group = start / panels, first = tokens * group / groups, count = tokens * (group + 1) / groups - first;
        const float *values = (const float *)inputs->data + first * width;
        for (int64_t token = 0; token < count; token++)
            for (int64_t block = 0; block < blocks; block++, values += BLOCK) quantize(values, &rounded[block * count + token]);

        for (; start < least(end, (group + 1) * panels); start++) {
            int64_t row = (start - group * panels) * LANES;
            sweep((const char *)weights->data + row * weights->nb[1], blocks, rounded, count, sums);
            float *results = (float *)node->data + first * height + row;
            for (int64_t token = 0; token < count; token++) _mm512_storeu_ps(results + token * height, sums[token]);
        }
    }
}
