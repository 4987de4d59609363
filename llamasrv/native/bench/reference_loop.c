// The native layer of the regression gate: llama.cpp's own generation loop, with no Python between tokens.

#include <time.h>

#include "llama.h"

// The caller passes the functions that it has bound. Linking could pick up another copy of the library.
struct functions {
    __typeof__(llama_batch_ext_clear) *batch_ext_clear;
    __typeof__(llama_batch_ext_add_token) *batch_ext_add_token;
    __typeof__(llama_batch_ext_set_pos) *batch_ext_set_pos;
    __typeof__(llama_batch_ext_set_output_logits) *batch_ext_set_output_logits;
    __typeof__(llama_process) *process;
    __typeof__(llama_synchronize) *synchronize;
    __typeof__(llama_get_logits_ith) *get_logits_ith;
    __typeof__(llama_sampler_sample) *sampler_sample;
    __typeof__(llama_token_to_piece) *token_to_piece;
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// Fills the batch with tokens of sequence 0 from `position` on. The last one gets logits.
static void fill(const struct functions *llama, struct llama_batch_ext *batch, const llama_token *tokens, int32_t count,
                 llama_pos position) {
    llama->batch_ext_clear(batch);
    for (int32_t index = 0; index < count; index++, position++) {
        llama->batch_ext_set_pos(batch, llama->batch_ext_add_token(batch, 0, tokens[index]), &position);
    }
    llama->batch_ext_set_output_logits(batch, count - 1, true);
}

// Continues the prompt by n_output tokens, and stores each with its seconds since the call. Returns the status of
// llama_process, and adds the time until each pass had ended to *forward.
int32_t generate(const struct functions *llama, struct llama_context *context, struct llama_batch_ext *batch,
                 const struct llama_vocab *vocab, struct llama_sampler *sampler, llama_token *prompt, int32_t n_prompt,
                 int32_t n_batch, llama_token biased_token, float bias, int32_t n_output, llama_token *output,
                 double *seconds, double *forward) {
    const double start = now();
    llama_token *pending = prompt;
    int32_t n_pending = n_prompt;
    llama_pos position = 0;
    char piece[256];
    for (int32_t index = 0; index < n_output; index++) {
        for (int32_t done = 0; done < n_pending; done += n_batch) {
            const int32_t count = n_pending - done < n_batch ? n_pending - done : n_batch;
            fill(llama, batch, pending + done, count, position);
            position += count;
            const double before = now();
            const int32_t status = llama->process(context, LLAMA_PROCESS_TYPE_DECODE, batch);
            llama->synchronize(context);
            *forward += now() - before;
            if (status != 0) {
                return status;
            }
        }
        llama->get_logits_ith(context, -1)[biased_token] += bias;
        output[index] = llama->sampler_sample(sampler, context, -1);
        llama->token_to_piece(vocab, output[index], piece, sizeof piece, 0, false);
        seconds[index] = now() - start;
        pending = &output[index];
        n_pending = 1;
    }
    return 0;
}
