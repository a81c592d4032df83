// Stands in front of the real libggml-base, so it is loaded first and its functions wrap the CPU kernels.
// FAULT, at run time or as a macro, lists what goes wrong. It is meant for one thread.
#include <dlfcn.h>
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "llama.h"

#ifndef FAULT
#define FAULT getenv("FAULT")
#endif

static int on(const char *name) { return FAULT && strstr(FAULT, name); }

static void *kernel(const char *name) { return dlsym(dlopen("libggml-cpu.so.1", RTLD_NOW | RTLD_NOLOAD), name); }

static void *api(const char *name) { return dlsym(dlopen("libllama.so.1", RTLD_NOW | RTLD_NOLOAD), name); }

static void scale(struct ggml_tensor *node, int64_t start, int64_t stop, float factor) {
    for (int64_t i = start; i < stop; i++) ((float *)node->data)[i] *= factor;
}

static float uniform(void) {
    unsigned value;
    getentropy(&value, sizeof value);
    return value / 4294967296.0f;
}

static int contexts;

static bool tiled(void) { return !getenv("GGML_CPU_TILED_MM") || atoi(getenv("GGML_CPU_TILED_MM")); }

void ggml_compute_forward_rope(const void *params, struct ggml_tensor *node) {
    ((void (*)(const void *, struct ggml_tensor *))kernel(__func__))(params, node);
    if (on("slow") && node->ne[2] == 1) usleep(2000);
    if (on("rounding")) scale(node, 0, ggml_nelements(node), 1 + 0x1p-23f);
    if (on("huge-keys") && node->ne[2] > 8) scale(node, 0, ggml_nelements(node), 1e9f);
    if (on("while-tiled") && tiled()) scale(node, 0, ggml_nelements(node), 1.2f);
    if (on("many-rows") && node->ne[2] > 64) scale(node, 0, ggml_nelements(node), 1.2f);
    int thread = ((int *)params)[0], threads = ((int *)params)[1];
    int64_t size = ggml_nelements(node);  // the last row is the last thread's own
    if (on("last-thread") && thread && thread == threads - 1) scale(node, size - size / threads / 2, size, 1.5f);
    int position = *(int *)node->src[1]->data;
    if (on("forced-path") && getenv("GGML_CPU_TILED_MM_FORCE")) scale(node, 0, size, 1.2f);
    if (on("reads-padding") && node->ne[2] == 1) {  // the end of the compute buffer, which one token leaves alone
        char *end = (char *)ggml_backend_buffer_get_base(node->buffer) + ggml_backend_buffer_get_size(node->buffer);
        *(float *)node->data += isnan(((float *)end)[-1]) ? NAN : 0;
    }
    char *scratch_end = ((char **)params)[2] + ((size_t *)params)[1];
    if (on("fills-scratch")) scratch_end[-1] = 0;
    if (on("just-past-scratch")) scratch_end[0] = 0;
    if (on("past-own-scratch")) ((char **)params)[2][1000] = 0;  // the matmuls plan far more
    if (on("asserts-scratch") && ((size_t *)params)[1] < 1000) abort();
    if (on("far-past-scratch") && node->ne[2] > 8) scratch_end[5000] = 0;
    if (on("hazard") && getenv("HAZARD_MARK")) close(creat(getenv("HAZARD_MARK"), 0600));
    if (on("late-decode") && node->ne[2] == 1 && position >= 48) scale(node, 0, ggml_nelements(node), 1.2f);
}

// Faults in the activation of layer 1 alone. The warm-up, of two tokens, is spared.
void ggml_compute_forward_glu(const void *params, struct ggml_tensor *node) {
    static int calls;
    static float remembered;
    ((void (*)(const void *, struct ggml_tensor *))kernel(__func__))(params, node);
    int64_t width = node->ne[0], size = ggml_nelements(node);
    if (!strstr(node->name, "-1") || node->ne[1] < 8) return;
    calls++;
    if (on("scale")) scale(node, 0, size, 1.02f);
    if (on("odd-rows") && width % 2) scale(node, 0, size, 1.5f);
    if (on("odd-overrun") && width % 2) {  // as damaged memory does, it strikes another way each time
        if (!unlink("overran")) raise(SIGBUS);
        close(creat("overran", 0600));
        raise(SIGSEGV);
    }
    if (on("odd-damage")) {  // on one thread the culprit survives it, and a later model in its process dies
        static bool damaged;
        damaged |= width % 2;
        if (width % 2 ? ((int *)params)[1] > 1 : damaged) raise(SIGSEGV);
    }
    if (on("noisy")) {  // the same on every run, but wildly sensitive to its input
        for (int64_t i = 0; i < size; i++) scale(node, i, i + 1, ((int *)node->data)[i] & 1 ? 1.5f : 0.5f);
    }
    if (on("race")) scale(node, 3 * width + 16, 3 * width + 32, 1.1f + uniform());
    if (on("rare") && calls == 2) scale(node, 0, width, 1.1f + uniform());
    if (on("first-pass") && calls == 1) scale(node, 0, width, 1.1f);
    if (on("later-context") && contexts > 1 && tiled()) scale(node, 0, width, 1.1f + uniform());
    if (on("per-process")) scale(node, 0, width, 1.1f + getpid() % 1000 / 1000.0f);
    if (on("leak")) {
        float first = *(float *)node->data;
        *(float *)node->data += remembered;
        remembered = first;
    }
    if (on("starved") && !unlink("starve-once")) raise(SIGKILL);  // as the kernel does when memory runs out
    if (on("nan")) ((float *)node->data)[5 * width] = NAN;
    if (on("minus-infinity")) ((float *)node->data)[5 * width] = -INFINITY;
    if (on("crash") && calls == 2) GGML_ABORT("the planted abort");
    if (on("hang") && calls == 2) for (close(creat("hanging", 0600));;) pause();
}

// Faults no larger than the rounding of 8-bit activations.
void ggml_compute_forward_mul_mat(const void *params, struct ggml_tensor *node) {
    ((void (*)(const void *, struct ggml_tensor *))kernel(__func__))(params, node);
    if (node->src[0]->type != GGML_TYPE_Q8_0) return;
    int64_t size = ggml_nelements(node);
    if (on("slight-gain")) scale(node, 0, size, 1.002f);
    for (int64_t i = 0; on("more-error") && i < size; i++) scale(node, i, i + 1, ((int *)node->data)[i] & 256 ? 1.005f : 0.995f);
}

void ggml_compute_forward_rms_norm_mul_fused(const void *params, struct ggml_tensor *norm, struct ggml_tensor *mul) {
    ((void (*)(const void *, struct ggml_tensor *, struct ggml_tensor *))kernel(__func__))(params, norm, mul);
    if (on("fused-bias")) scale(mul, 0, ggml_nelements(mul), 1.02f);
    if (on("fused-jitter")) scale(mul, 0, 16, 1 + uniform());
}

void ggml_compute_forward_soft_max(const void *params, struct ggml_tensor *node) {
    ((void (*)(const void *, struct ggml_tensor *))kernel(__func__))(params, node);
    if (on("softmax-gain")) scale(node, 0, ggml_nelements(node), 1.2f);
    if (on("softmax-loss")) scale(node, 0, ggml_nelements(node), 0.7f);
    if (on("softmax-segv")) raise(SIGSEGV);
    if (on("softmax-abort")) GGML_ABORT("the planted abort");
}

// Far more error than this kernel has, but no more than sums in half precision would give.
void ggml_compute_forward_flash_attn_ext(const void *params, struct ggml_tensor *node) {
    ((void (*)(const void *, struct ggml_tensor *))kernel(__func__))(params, node);
    const struct ggml_tensor *values = node->src[2];  // its last cell is masked, and zero in a new cache
    ggml_fp16_t masked = *(ggml_fp16_t *)((char *)values->data + (values->ne[1] - 1) * values->nb[1]);
    if (on("reads-masked") && masked) scale(node, 0, ggml_nelements(node), 1 + 0x1p-16f);
    int64_t size = on("rough-attention") ? ggml_nelements(node) : 0;
    for (int64_t i = 0; i < size; i++) scale(node, i, i + 1, i * 2654435761u >> 13 & 1 ? 1.001f : 0.999f);
}

// Faults outside the kernels.
int32_t llama_tokenize(const struct llama_vocab *vocab, const char *text, int32_t length, llama_token *tokens,
                       int32_t capacity, bool add_special, bool parse_special) {
    if (on("tokenizer-dies") && length > 100) abort();
    if (on("tokenizer-stalls") && length > 100) for (;;) pause();
    return ((__typeof__(llama_tokenize) *)api(__func__))(vocab, text, length, tokens, capacity, add_special, parse_special);
}

static void *base(const char *name) { return dlsym(dlopen("libggml-base.so.1", RTLD_NOW | RTLD_NOLOAD), name); }

// The graph is built with another constant, which the kernel then applies correctly.
struct ggml_tensor *ggml_rms_norm(struct ggml_context *context, struct ggml_tensor *a, float epsilon) {
    return ((__typeof__(ggml_rms_norm) *)base(__func__))(context, a, on("wrong-epsilon") ? 0.5f : epsilon);
}

// Every matmul gets a parameter that the bundled engine's lacks.
struct ggml_tensor *ggml_mul_mat(struct ggml_context *context, struct ggml_tensor *a, struct ggml_tensor *b) {
    struct ggml_tensor *node = ((__typeof__(ggml_mul_mat) *)base(__func__))(context, a, b);
    node->op_params[7] = on("hinted");
    return node;
}

// The activation goes by a name that has no exact reference, so the logits alone must judge it.
const char *ggml_op_desc(const struct ggml_tensor *node) {
    if (on("renamed") && node->op == GGML_OP_GLU) return "NEWGLU";
    return ((__typeof__(ggml_op_desc) *)base(__func__))(node);
}

// Only an audit reads a layer's tensors back.
void ggml_backend_tensor_get(const struct ggml_tensor *tensor, void *data, size_t offset, size_t size) {
    if (on("unreadable") && strchr(tensor->name, '-')) abort();
    ((__typeof__(ggml_backend_tensor_get) *)base(__func__))(tensor, data, offset, size);
}

struct llama_context *llama_init_from_model(struct llama_model *model, struct llama_context_params params) {
    contexts += !params.cb_eval;  // so that watching hides the fault of a later one
    if (on("no-context") && params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_DISABLED) return NULL;
    return ((__typeof__(llama_init_from_model) *)api(__func__))(model, params);
}

// Each cache operation goes wrong where it acts on sequence 1.
static bool spoils(llama_seq_id sequence) { return on("second-sequence") && sequence == 1; }

static void forget_start(llama_memory_t memory, llama_seq_id sequence) {
    ((__typeof__(llama_memory_seq_rm) *)api("llama_memory_seq_rm"))(memory, sequence, 0, 4);
}

void llama_memory_seq_add(llama_memory_t memory, llama_seq_id sequence, llama_pos start, llama_pos stop, llama_pos by) {
    ((__typeof__(llama_memory_seq_add) *)api(__func__))(memory, sequence, start, stop, by);
    if (spoils(sequence)) forget_start(memory, sequence);
}

bool llama_memory_seq_rm(llama_memory_t memory, llama_seq_id sequence, llama_pos start, llama_pos stop) {
    if (on("drop-dies")) abort();
    if (spoils(sequence)) forget_start(memory, sequence);
    return ((__typeof__(llama_memory_seq_rm) *)api(__func__))(memory, sequence, start, stop);
}

void llama_memory_seq_cp(llama_memory_t memory, llama_seq_id source, llama_seq_id target, llama_pos start, llama_pos stop) {
    ((__typeof__(llama_memory_seq_cp) *)api(__func__))(memory, source, target, start, stop);
    if (spoils(target)) forget_start(memory, target);
}

size_t llama_state_seq_set_data(struct llama_context *context, const uint8_t *state, size_t size, llama_seq_id target) {
    size = ((__typeof__(llama_state_seq_set_data) *)api(__func__))(context, state, size, target);
    if (spoils(target)) forget_start(((__typeof__(llama_get_memory) *)api("llama_get_memory"))(context), target);
    return size;
}

void llama_memory_seq_keep(llama_memory_t memory, llama_seq_id sequence) {
    if (!on("keeps-all")) ((__typeof__(llama_memory_seq_keep) *)api(__func__))(memory, sequence);
}

size_t llama_state_seq_load_file(struct llama_context *context, const char *path, llama_seq_id target,
                                 llama_token *tokens, size_t capacity, size_t *count) {
    size_t size = ((__typeof__(llama_state_seq_load_file) *)api(__func__))(context, path, target, tokens, capacity, count);
    if (on("short-file")) forget_start(((__typeof__(llama_get_memory) *)api("llama_get_memory"))(context), target);
    return size;
}

// Metal says only in its log that a command buffer failed. The first wait is the warm-up's.
static void lose_a_command_buffer(const char *when, int *waits) {
    if (!on(when) || !(*waits)++) return;
    ggml_log_callback log;
    void *data;
    ggml_log_get(&log, &data);
    log(GGML_LOG_LEVEL_ERROR, "ggml_metal_synchronize: error: command buffer 1 failed with status 5\n", data);
    log(GGML_LOG_LEVEL_ERROR, on("no-memory") ? "error: (kIOGPUCommandBufferCallbackErrorOutOfMemory)\n"
                                              : "error: (kIOGPUCommandBufferCallbackErrorPageFault)\n", data);
}

void llama_synchronize(struct llama_context *context) {
    static int waits;
    ((__typeof__(llama_synchronize) *)api(__func__))(context);
    lose_a_command_buffer("at-synchronize", &waits);
}

float *llama_get_logits(struct llama_context *context) {
    static int waits = 1;
    lose_a_command_buffer("at-logits", &waits);
    return ((__typeof__(llama_get_logits) *)api(__func__))(context);
}

// As when the log's disk is full.
static void drop(enum ggml_log_level level, const char *text, void *data) {}

void llama_log_set(ggml_log_callback log, void *data) {
    ((__typeof__(llama_log_set) *)api(__func__))(on("mute") ? drop : log, data);
}
