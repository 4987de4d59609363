// The table of token recycling: the model's likeliest next tokens, averaged by the one to three tokens before them.

#include "../sampling/top_logits.h"

enum {
    CANDIDATES = 8,
    MAX_ORDER = 3,
    WAYS = 4,        // The entries that a context may take.
    MAX_COUNT = 32,  // An entry is the mean of about this many of the latest rows.
    PROB_SCALE = 65535,
    MAX_MIXED = 2 * MAX_ORDER * CANDIDATES,
};
// In replays, 16 candidates or a weight from 0.7 to 3 change acceptance by under 0.002, and the third order adds 0.005.
static const float SHORTER_CONTEXT_WEIGHT = 0.75f;

// Its size is repeated in Python.
struct entry {
    uint32_t tag;
    uint32_t count;  // 0 if the entry is free.
    llama_token tokens[CANDIDATES];
    uint16_t probs[CANDIDATES];
};

struct table {
    struct entry *entries;
    uint64_t n_entries;  // A multiple of WAYS.
};

struct mixture {
    int size;
    llama_token tokens[MAX_MIXED];
    float probs[MAX_MIXED];
};

static void add(struct mixture *mixture, llama_token token, float prob) {
    int i = 0;
    while (i < mixture->size && mixture->tokens[i] != token) i++;
    if (i == mixture->size) mixture->tokens[mixture->size++] = token;
    mixture->probs[i] += prob;
}

static void add_entry(struct mixture *mixture, const struct entry *entry, float weight) {
    for (int i = 0; i < CANDIDATES; i++)
        if (entry->probs[i]) add(mixture, entry->tokens[i], weight * entry->probs[i] / PROB_SCALE);
}

static int likeliest(const struct mixture *mixture) {
    int best = 0;
    for (int i = 1; i < mixture->size; i++)
        if (mixture->probs[i] > mixture->probs[best]) best = i;
    return best;
}

static uint64_t extend_hash(uint64_t hash, llama_token token) {
    hash = (hash + (uint32_t)token + 1) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 29;
}

// Returns the entry of a context's hash. If there is none: NULL, or with `create` the least used one, emptied.
static struct entry *find(const struct table *table, uint64_t hash, bool create) {
    struct entry *ways = table->entries + (hash >> 32) % (table->n_entries / WAYS) * WAYS, *least_used = ways;
    for (struct entry *entry = ways; entry < ways + WAYS; entry++) {
        if (entry->count && entry->tag == (uint32_t)hash) return entry;
        if (entry->count < least_used->count) least_used = entry;
    }
    if (!create) return NULL;
    *least_used = (struct entry){.tag = (uint32_t)hash};
    return least_used;
}

// Averages a row of logits into the entries of the tokens that end at `end`, of which there are `length`.
void learn(const struct table *table, const llama_token *end, int32_t length, const float *logits, int32_t n_vocab) {
    llama_token_data top[CANDIDATES];
    if (!logits || !find_highest(logits, n_vocab, top, CANDIDATES)) return;
    float highest = -INFINITY, sum = 0;
    for (int i = 0; i < CANDIDATES; i++) highest = fmaxf(highest, top[i].logit);
    if (highest == -INFINITY) return;
    for (int i = 0; i < CANDIDATES; i++) sum += top[i].p = expf(top[i].logit - highest);
    uint64_t hash = 0;
    for (int order = 1; order <= MAX_ORDER && order <= length; order++) {
        struct entry *entry = find(table, hash = extend_hash(hash, end[-order]), true);
        entry->count += entry->count < MAX_COUNT;
        struct mixture mixture = {0};
        add_entry(&mixture, entry, 1 - 1.0f / entry->count);
        for (int i = 0; i < CANDIDATES; i++) add(&mixture, top[i].id, top[i].p / sum / entry->count);
        for (int i = 0; i < CANDIDATES; i++) {
            int best = likeliest(&mixture);
            entry->tokens[i] = mixture.tokens[best];
            entry->probs[i] = (uint16_t)(fminf(mixture.probs[best], 1) * PROB_SCALE);
            mixture.probs[best] = 0;
        }
    }
}

// Interpolates the entries of each order, trusting each by its count, as Witten-Bell smoothing does.
static void mix(struct mixture *mixture, const struct table *table, const llama_token *end) {
    uint64_t hash = 0;
    for (int order = 1; order <= MAX_ORDER; order++) {
        hash = extend_hash(hash, end[-order]);
        const struct entry *entry = find(table, hash, false);
        if (!entry) continue;
        float total = entry->count + SHORTER_CONTEXT_WEIGHT;
        for (int i = 0; i < mixture->size; i++) mixture->probs[i] *= SHORTER_CONTEXT_WEIGHT / total;
        add_entry(mixture, entry, entry->count / total);
    }
}

// Appends the likeliest tokens to the MAX_ORDER in `tokens`, and returns how many. It goes on while the product of
// their `probs` is at least `min_prob`.
int32_t predict(const struct table *table, llama_token *tokens, float *probs, int32_t max_tokens, float min_prob) {
    int count = 0;
    for (float product = 1; count < max_tokens && product >= min_prob; product *= probs[count++]) {
        struct mixture mixture = {0};
        mix(&mixture, table, tokens + MAX_ORDER + count);
        if (!mixture.size) break;
        int best = likeliest(&mixture);
        tokens[MAX_ORDER + count] = mixture.tokens[best];
        probs[count] = mixture.probs[best];
    }
    return count;
}
