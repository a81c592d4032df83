// Turns rows of logits into the figures of a trace. It shares no code with the kernels under test.
// A row is reduced by one thread, in a fixed order of eight lanes and without fused multiply-adds,
// so the bits depend on neither the number of threads nor the vector width of the machine.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define LANES 8
#define BLOCK 32  // four vectors, to keep four dependency chains in flight
#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

// The block at `at`, or for the ragged end a copy padded with minus infinity.
INLINE const float *block_at(const float *row, int at, int size, float *padded) {
    if (at + BLOCK <= size) return row + at;
    for (int i = 0; i < BLOCK; i++) padded[i] = at + i < size ? row[at + i] : -INFINITY;
    return padded;
}

INLINE floats load(const float *from) {
    floats value;
    memcpy(&value, from, sizeof value);
    return value;
}

// Clamps where exp() is negligible and its products are not yet denormal. A NaN passes through.
INLINE floats clamp_low(floats x) {
    const floats lowest = (floats){0} - 60.0f;
    ints low = x < lowest;
    return (floats)(((ints)lowest & low) | ((ints)x & ~low));
}

// exp(x) for -60 <= x <= 0 as 2^n * exp(r), with a Taylor series for |r| <= ln(2) / 2.
INLINE floats exp_lanes(floats x) {
    const float rounder = 0x1.8p23f;
    floats shifted = x * 1.44269504f + rounder;
    floats n = shifted - rounder;
    floats r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
    floats r2 = r * r;
    floats tail = ((0.5f + r * (1.0f / 6)) + r2 * (1.0f / 24 + r * (1.0f / 120))) +
                  (r2 * r2) * (1.0f / 720 + r * (1.0f / 5040));
    return (1.0f + (r + r2 * tail)) * (floats)(((words)shifted << 23) + 0x3f800000u);
}

INLINE double lane_sum(floats lanes) {
    double sum = 0;
    for (int i = 0; i < LANES; i++) sum += lanes[i];
    return sum;
}

// First pass: the largest logits, and a fingerprint of every bit. Each mixing step is invertible,
// so a change to any one logit always changes the state of its lane.
static uint64_t scan(const float *row, int size, int top, int32_t *ids, float *values) {
    words state[4] = {{0}};
    float padded[BLOCK];
    for (int i = 0; i < top; i++) ids[i] = 0, values[i] = -INFINITY;
    for (int at = 0; at < size; at += BLOCK) {
        const float *block = block_at(row, at, size, padded);
        const floats threshold = (floats){0} + values[top - 1];
        ints above = {0};
        for (int v = 0; v < 4; v++) {
            floats x = load(block + v * LANES);
            above |= x > threshold;
            state[v] = (state[v] ^ (words)x) * 0x9e3779b1u;
            state[v] ^= state[v] >> 15;
        }
        uint64_t any[4];
        memcpy(any, &above, sizeof any);
        if (!(any[0] | any[1] | any[2] | any[3])) continue;
        for (int i = 0; i < BLOCK; i++) {
            if (!(block[i] > values[top - 1])) continue;
            int rank = top - 1;
            for (; rank > 0 && block[i] > values[rank - 1]; rank--) {
                values[rank] = values[rank - 1];
                ids[rank] = ids[rank - 1];
            }
            values[rank] = block[i];
            ids[rank] = at + i;
        }
    }
    uint64_t fingerprint = 0;
    for (int i = 0; i < BLOCK; i++) {
        fingerprint = (fingerprint ^ state[i / LANES][i % LANES]) * 0x9e3779b97f4a7c15u;
        fingerprint ^= fingerprint >> 29;
    }
    return fingerprint;
}

// Second pass, while the row is in cache: the log of the softmax's denominator, and the mean under
// that softmax of the shifted logit (or of row - other, given another row).
INLINE void moments(const float *row, const float *other, int size, float peak, double *log_sum, double *mean) {
    double sum = 0, weighted = 0;
    float padded[BLOCK], other_padded[BLOCK];
    for (int start = 0; start < size; start += 8 * BLOCK) {  // short float sums, gathered in double
        floats sums = {0}, products = {0};
        for (int at = start; at < size && at < start + 8 * BLOCK; at += BLOCK) {
            const float *block = block_at(row, at, size, padded);
            const float *other_block = other ? block_at(other, at, size, other_padded) : NULL;
            for (int v = 0; v < 4; v++) {
                floats raw = load(block + v * LANES);
                floats x = clamp_low(raw - peak);
                floats weight = exp_lanes(x);
                if (other) x = (floats)((ints)(raw - load(other_block + v * LANES)) & (x > -60.0f));
                sums += weight;
                products += weight * x;
            }
        }
        sum += lane_sum(sums);
        weighted += lane_sum(products);
    }
    *log_sum = log(sum);
    *mean = weighted / sum;
}

struct pr_figures {
    int vocabulary, top;
    const int32_t *targets;
    float *nll, *entropy, *top_logprobs;
    int32_t *top_ids;
    uint64_t *fingerprints;
    // To compare two models. Each slot of `saved` holds the first one's row, and then its largest logit.
    float *saved, *divergence;  // without `divergence`, the rows are being saved
};

// The exact KL divergence of softmax(row) from the saved row's. `normalizer` is the log of the row's sum of exp().
static double divergence(const float *saved, const float *row, int size, double normalizer) {
    double log_sum, mean_gap;
    moments(saved, row, size, saved[size], &log_sum, &mean_gap);
    return mean_gap - (saved[size] + log_sum) + normalizer;
}

// Reduces rows [start, stop) of `logits`; row i fills slot slots[i] of each array.
void pr_reduce(const struct pr_figures *out, const float *logits, const int64_t *slots, int start, int stop) {
    const int top = out->top;
    for (int i = start; i < stop; i++) {
        const float *row = logits + (size_t)i * out->vocabulary;
        const int64_t slot = slots[i];
        float *best = out->top_logprobs + slot * top;
        out->fingerprints[slot] = scan(row, out->vocabulary, top, out->top_ids + slot * top, best);
        const double peak = best[0];
        double log_sum, mean;
        moments(row, NULL, out->vocabulary, best[0], &log_sum, &mean);
        out->nll[slot] = log_sum - (row[out->targets[slot]] - peak);
        out->entropy[slot] = log_sum - mean;
        for (int k = 0; k < top; k++) best[k] = (best[k] - peak) - log_sum;
        if (!out->saved) continue;
        float *saved = out->saved + slot * (out->vocabulary + 1);
        if (out->divergence) out->divergence[slot] = divergence(saved, row, out->vocabulary, peak + log_sum);
        else memcpy(saved, row, out->vocabulary * sizeof *row), saved[out->vocabulary] = peak;
    }
}
