// Multiplies one panel of weights by a group of tokens.
//
// This file is compiled once for each weight type that a model has, with ggml's name for it in the macro TYPE. So all
// that differs between types is constant here, and nobody waits for the compiler to build types that they do not use.

#include "gemm_float.h"
#include "panel_task.h"
#include "weight_types.h"

#define IS_OURS(name) (GGML_TYPE_##name == TYPE)

// Of the chain of conditions that the table expands to, only our type's holds.
#define FORMAT_IF_OURS(name, unpacker, ...) IS_OURS(name) ? (struct quant_format){__VA_ARGS__} :
#define FORMAT (QUANTIZED_TYPES(FORMAT_IF_OURS) FLOAT_TYPES(FORMAT_IF_OURS)(struct quant_format){0})
#define OR_IS_OURS(name, ...) || IS_OURS(name)
enum { IS_QUANTIZED = false QUANTIZED_TYPES(OR_IS_OURS) };

ALWAYS_INLINE void unpack(struct reader reader, struct sink sink) {
#define UNPACK(name, unpacker, ...) if (IS_OURS(name)) unpacker(reader, sink);
    QUANTIZED_TYPES(UNPACK)
}

ALWAYS_INLINE void unpack_floats(struct reader reader, struct float_column *columns, int v) {
#define UNPACK_FLOATS(name, unpacker, ...) if (IS_OURS(name)) unpacker(reader, columns, v);
    FLOAT_TYPES(UNPACK_FLOATS)
}

// Returns how many of the remaining tokens the next tile takes. A tile loads each weight once for all its tokens,
// which is what makes a small batch cheap. Two tiles of four are faster than one of six and one of two.
static inline int64_t tile_size(int64_t remaining) {
    if (QUANT_TILE > 4 && (remaining == 4 || remaining == 5 || remaining == 8)) return 4;
    return remaining >= QUANT_TILE ? QUANT_TILE : min(remaining, 2);
}

// Returns the prefetcher for super-block `index` of the next panel. Its prefetches are spread over the unpacking of
// this panel's, and over the `tiles` that follow, which call it once for each block.
ALWAYS_INLINE struct prefetcher plan_prefetches(const struct panel_task *task, int64_t index, int64_t tiles) {
    const size_t bytes = PANEL_ROWS * super_block_bytes(FORMAT);
    const size_t prefetches = (PANEL_VECTORS * prefetches_per_block(FORMAT) + tiles) * SUB_BLOCKS;
    uintptr_t upcoming = (uintptr_t)task->next_panel + index * bytes / STREAMS;
    return (struct prefetcher){upcoming, task->panel_bytes / STREAMS, ceil_div(bytes / STREAMS, prefetches)};
}

// Unpacks super-block `index` of one vector of the panel, and returns how many blocks that is.
ALWAYS_INLINE int unpack_vector(const struct panel_task *task, int64_t index, struct sink sink,
                                struct prefetcher *prefetcher) {
    const size_t offset = index * super_block_bytes(FORMAT);
    struct reader reader = {NULL, offset, task->first_rows[sink.v], task->row_stride};
    sink.prefetcher = prefetcher;
    if (FORMAT.block_size == SUPER_BLOCK) return unpack(reader, sink), SUB_BLOCKS;
    const int blocks = min(SUB_BLOCKS, task->width / BLOCK - index * SUB_BLOCKS);
    for (; sink.first < blocks; sink.first++, reader.offset += FORMAT.block_bytes) unpack(reader, sink);
    return blocks;
}

// Unpacks the panel's super-block `index` into the task, and returns how many blocks that is.
ALWAYS_INLINE int unpack_panel(struct panel_task *task, int64_t index, struct prefetcher *prefetcher) {
    int blocks = 0;
    for (struct sink sink = {.tile.format = FORMAT, .stored = task->unpacked.blocks}; sink.v < PANEL_VECTORS; sink.v++)
        blocks = unpack_vector(task, index, sink, prefetcher);
    return blocks;
}

// Multiplies the unpacked super-block by `count` tokens, from token `first` on.
ALWAYS_INLINE void gemm_quant_tile(struct panel_task *task, int64_t index, int blocks, int64_t first, int count,
                                   struct prefetcher *prefetcher) {
    const struct quant_inputs *inputs[QUANT_TILE];
    vfloat sums[QUANT_TILE][PANEL_VECTORS];
    const struct quant_tile tile = {FORMAT, count, PANEL_VECTORS, inputs, sums};
    start_tile(tile, task->inputs + first, index * task->input_stride);
    for (int b = 0; b < blocks; b++) {
        prefetch(prefetcher, 1);
        multiply_block(tile, task->unpacked.blocks[b], b);
    }
    finish_tile(tile, task->sums + first, 0);
}

// Multiplies the panel by all of the task's `count` tokens while it is unpacked. Loads, unpacking and arithmetic then
// overlap, and each sum is still the one that a tile would make.
ALWAYS_INLINE void gemm_quant_direct(struct panel_task *task, int count) {
    const struct quant_inputs *inputs[QUANT_TILE];
    vfloat sums[QUANT_TILE][PANEL_VECTORS];
    const struct quant_tile tile = {FORMAT, count, 1, inputs, sums};
    for (int64_t index = 0; index * SUPER_BLOCK < task->width; index++) {
        struct prefetcher prefetcher = plan_prefetches(task, index, 0);
        for (int v = 0; v < PANEL_VECTORS; v++) {
            start_tile(tile, task->inputs, index * task->input_stride);
            unpack_vector(task, index, (struct sink){.tile = tile, .v = v}, &prefetcher);
            finish_tile(tile, task->sums, v);
        }
    }
}

// Multiplies a quantized panel by the task's tokens: unpacks SUPER_BLOCK columns, runs every tile on them, and repeats.
static __attribute__((flatten)) void gemm_quant_panel(struct panel_task *task) {
    const int64_t tokens = task->tokens, width = task->width, tiles = ceil_div(tokens, QUANT_TILE);
#define DIRECT(count) if (count <= DIRECT_TILE && tokens == count) return gemm_quant_direct(task, count)
    DIRECT(1); DIRECT(2); DIRECT(3); DIRECT(4); DIRECT(5); DIRECT(6);
    for (int64_t index = 0; index * SUPER_BLOCK < width; index++) {
        struct prefetcher prefetcher = plan_prefetches(task, index, tiles);
        const int blocks = unpack_panel(task, index, &prefetcher);
        for (int64_t t = 0, count; t < tokens; t += count) {
            count = tile_size(tokens - t);
            if (count == QUANT_TILE) gemm_quant_tile(task, index, blocks, t, QUANT_TILE, &prefetcher);
            else if (QUANT_TILE > 4 && count == 4) gemm_quant_tile(task, index, blocks, t, 4, &prefetcher);
            else if (count == 2) gemm_quant_tile(task, index, blocks, t, 2, &prefetcher);
            else gemm_quant_tile(task, index, blocks, t, 1, &prefetcher);
        }
    }
}

#ifdef __AMX_BF16__
// As `gemm_quant_panel`, in bfloat16 on AMX's tiles. A last tile with too few tokens computes sums that nobody reads.
static __attribute__((flatten)) void gemm_amx_panel(struct panel_task *task) {
    const int64_t tokens = task->tokens, width = task->width, rounds = ceil_div(tokens, 2 * TILE_ROWS);
    const size_t tile_stride = width / BLOCK * TILE_BYTES;
    for (int64_t index = 0; index * SUPER_BLOCK < width; index++) {
        // Dequantizing takes about as long as one more round. Interleaving it with the rounds gains nothing.
        struct prefetcher prefetcher = plan_prefetches(task, index, rounds + 1);
        int blocks = unpack_panel(task, index, &prefetcher);
        for (int b = 0; b < blocks; b++) {
            prefetch(&prefetcher, 1);
            dequantize_block(FORMAT, task->unpacked.blocks[b], task->dequantized + b);
        }
        for (int64_t t = 0; t < tokens; t += 2 * TILE_ROWS) {
            const char *inputs = (const char *)task->inputs[t] + index * SUB_BLOCKS * TILE_BYTES;
            bool is_double = tokens - t > TILE_ROWS;
            load_sums(task->sums + t, is_double);
            for (int b = 0; b < blocks; b++) {
                prefetch(&prefetcher, 1);
                gemm_amx_block(task->dequantized + b, inputs + b * TILE_BYTES, tile_stride, is_double);
            }
            store_sums(task->sums + t, is_double);
        }
    }
}
#endif

// As `gemm_quant_panel`, for floating-point weights.
static __attribute__((flatten)) void gemm_float_panel(struct panel_task *task) {
    const size_t bytes = FLOAT_BLOCK * FORMAT.block_bytes;
    struct prefetcher prefetcher = {(uintptr_t)task->next_panel, task->panel_bytes / STREAMS,
                                    bytes * LANES / STREAMS / prefetches_for(bytes)};
    struct float_column *panel = task->unpacked.columns;
    for (int64_t first = 0; first < task->width; first += FLOAT_COLUMNS) {
        int64_t columns = min(FLOAT_COLUMNS, task->width - first);
        for (int v = 0; v < PANEL_VECTORS; v++)
            for (int64_t column = 0; column < columns; column += FLOAT_BLOCK) {
                const size_t offset = (first + column) * FORMAT.block_bytes;
                struct reader reader = {NULL, offset, task->first_rows[v], task->row_stride};
                prefetch(&prefetcher, prefetches_for(bytes));
                unpack_floats(reader, panel + column, v);
            }
        struct float_gemm gemm = {panel, columns, task->inputs, first, (float *)task->sums, PANEL_ROWS, false};
        gemm_float(&gemm, task->tokens);
    }
}

const struct weight_type *describe_type(void) {
    static struct weight_type type = {
        .gemm_panel = IS_QUANTIZED ? gemm_quant_panel : gemm_float_panel,
#ifdef __AMX_BF16__
        .gemm_amx_panel = IS_QUANTIZED ? gemm_amx_panel : NULL,
#endif
        .is_quantized = IS_QUANTIZED,
        .codebook = codebook,
    };
    type.format = FORMAT;
    return &type;
}
