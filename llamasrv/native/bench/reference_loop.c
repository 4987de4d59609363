// The native rung of the regression gate: llama.cpp's own generation loop, with no Python between tokens.

#include <time.h>

#include "llama.h"

// The caller passes the functions that it has bound. Linking could pick up another copy of the library.
struct functions {
    __typeof__(llama_batch_get_one) *batch_get_one;
    __typeof__(llama_decode) *decode;
    __typeof__(llama_get_logits_ith) *get_logits_ith;
    __typeof__(llama_sampler_sample) *sampler_sample;
    __typeof__(llama_token_to_piece) *token_to_piece;
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// Continues the prompt by n_reply tokens, and notes each with its seconds since the call. Returns llama_decode's status,
// and adds the time spent in it to *forward.
int32_t generate(const struct functions *llama, struct llama_context *context, const struct llama_vocab *vocab,
                 struct llama_sampler *sampler, llama_token *prompt, int32_t n_prompt, int32_t n_batch,
                 llama_token favoured, float bias, int32_t n_reply, llama_token *reply, double *seconds,
                 double *forward) {
    const double start = now();
    llama_token *pending = prompt;
    int32_t n_pending = n_prompt;
    char piece[256];
    for (int32_t index = 0; index < n_reply; index++) {
        for (int32_t done = 0; done < n_pending; done += n_batch) {
            const int32_t count = n_pending - done < n_batch ? n_pending - done : n_batch;
            const double before = now();
            const int32_t status = llama->decode(context, llama->batch_get_one(pending + done, count));
            *forward += now() - before;
            if (status != 0) {
                return status;
            }
        }
        llama->get_logits_ith(context, -1)[favoured] += bias;
        reply[index] = llama->sampler_sample(sampler, context, -1);
        llama->token_to_piece(vocab, reply[index], piece, sizeof piece, 0, false);
        seconds[index] = now() - start;
        pending = &reply[index];
        n_pending = 1;
    }
    return 0;
}
