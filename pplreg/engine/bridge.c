// The one place that knows llama.cpp's API. It is compiled against each engine's own headers, so struct
// layouts and enum values are that build's; Python sees only the plain types declared here.
// native.py defines HAS_<word> for each word that those headers contain, and FILE_TYPES.
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#else
#include <link.h>
#include <malloc.h>
#endif
#include "ggml-backend.h"
#include "llama.h"

#define MAX_DEVICES 64

// ---- the process and its devices

// False if the default parameters make no sense when read with these headers.
bool pr_layout_matches(void) {
    struct llama_context_params context = llama_context_default_params();
    struct llama_model_params model = llama_model_default_params();
    return context.type_k == GGML_TYPE_F16 && context.type_v == GGML_TYPE_F16 && context.offload_kqv &&
           !context.embeddings && !context.cb_eval && !context.abort_callback && !model.vocab_only &&
           !model.check_tensors && !model.devices && !model.kv_overrides && !model.progress_callback &&
           model.split_mode == LLAMA_SPLIT_MODE_LAYER;
}

static bool traced;  // this process is asked which code ran, and on which shapes

// Debug lines would crowd the cause of a crash out of the end of the log.
static void on_log(enum ggml_log_level level, const char *text, void *unused) {
    static _Thread_local bool skipping;
    if (level != GGML_LOG_LEVEL_CONT) skipping = level == GGML_LOG_LEVEL_DEBUG;
    if (!skipping || (traced && strstr(text, "compiling pipeline"))) fputs(text, stderr);
}

void pr_start(const char *backend_folder, bool is_traced) {
    traced = is_traced;
    llama_log_set(on_log, NULL);
    if (ggml_backend_reg_count() == 0) ggml_backend_load_all_from_path(backend_folder);
    if (ggml_backend_reg_count() > 0) llama_backend_init();
}

typedef void (*on_text)(const char *);

#ifdef __APPLE__
void pr_each_library(on_text report) {
    for (uint32_t i = 0; i < _dyld_image_count(); i++) report(_dyld_get_image_name(i));
}
#else
static int report_library(struct dl_phdr_info *info, size_t size, void *report) {
    ((on_text)report)(info->dlpi_name);
    return 0;
}
void pr_each_library(on_text report) { dl_iterate_phdr(report_library, (void *)report); }
#endif

void pr_each_feature(int device, on_text report) {
    ggml_backend_reg_t backend = ggml_backend_dev_backend_reg(ggml_backend_dev_get(device));
    ggml_backend_get_features_t features =
        (ggml_backend_get_features_t)ggml_backend_reg_get_proc_address(backend, "ggml_backend_get_features");
    for (struct ggml_backend_feature *f = features ? features(backend) : NULL; f && f->name; f++) report(f->name);
}

struct pr_device {
    const char *name, *description, *backend;
    int is_gpu, integrated;
};

int pr_device_count(void) { return (int)ggml_backend_dev_count(); }

void pr_device(int index, struct pr_device *out) {
    ggml_backend_dev_t device = ggml_backend_dev_get(index);
    enum ggml_backend_dev_type type = ggml_backend_dev_type(device);
    out->name = ggml_backend_dev_name(device);
    out->description = ggml_backend_dev_description(device);
    out->backend = ggml_backend_reg_name(ggml_backend_dev_backend_reg(device));
    out->is_gpu = type != GGML_BACKEND_DEVICE_TYPE_CPU && type != GGML_BACKEND_DEVICE_TYPE_ACCEL;
    out->integrated = out->is_gpu && type != GGML_BACKEND_DEVICE_TYPE_GPU;
}

int64_t pr_device_memory_free(int index) {
    size_t available, total;
    ggml_backend_dev_memory(ggml_backend_dev_get(index), &available, &total);
    return (int64_t)available;
}

// The op that writes to a cache of that type, if the device lacks it. The scheduler cannot move such an op to
// the CPU, and would abort. A shift turns the keys in place, or copies quantized ones out and back.
const char *pr_lacks_for_cache(int device, int type, bool shifts) {
    struct ggml_context *graph = ggml_init((struct ggml_init_params){.mem_size = 1 << 16, .no_alloc = true});
    struct ggml_tensor *cache = ggml_new_tensor_2d(graph, type, 256, 4), *rows = ggml_new_tensor_2d(graph, GGML_TYPE_F32, 256, 4);
    struct ggml_tensor *writes[2] = {NULL, NULL}, *position = ggml_new_tensor_1d(graph, GGML_TYPE_I32, 1);
    if (shifts) writes[1] = ggml_is_quantized(type) ? ggml_cpy(graph, rows, cache) : ggml_rope_inplace(graph, cache, position, 256, 0);
#ifdef HAS_ggml_set_rows
    writes[0] = ggml_set_rows(graph, cache, rows, ggml_new_tensor_1d(graph, GGML_TYPE_I64, 4));
#endif
    const char *lacking = NULL;
    for (int i = 0; i < 2 && !lacking; i++) {
        if (writes[i] && !ggml_backend_dev_supports_op(ggml_backend_dev_get(device), writes[i])) lacking = ggml_op_desc(writes[i]);
    }
    ggml_free(graph);
    return lacking;
}

bool pr_takes_tensor_of(int device, int64_t bytes) {
    struct ggml_context *graph = ggml_init((struct ggml_init_params){.mem_size = 1 << 16, .no_alloc = true});
    struct ggml_tensor *rows = ggml_new_tensor_2d(graph, GGML_TYPE_F32, 1 << 16, 1 + bytes / (4 << 16));
    bool takes = ggml_backend_dev_supports_op(ggml_backend_dev_get(device), ggml_add(graph, rows, rows));
    ggml_free(graph);
    return takes;
}

// Counts signs of life inside one long call, so that slow is not taken for hung.
static atomic_long heartbeats;
long pr_heartbeats(void) { return heartbeats; }
static bool on_load_progress(float progress, void *unused) { return ++heartbeats, true; }
static bool on_abort_query(void *unused) { return ++heartbeats, false; }

// ---- models

int pr_tensor_type(const char *name) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        const char *known = ggml_type_name(type);
        if (known && strcmp(known, name) == 0) return type;
    }
    return -1;
}

int pr_file_type(const char *name) {
    if (strcmp(name, "F32") == 0) return LLAMA_FTYPE_ALL_F32;
#define X(type) if (strcmp(name, #type) == 0) return LLAMA_FTYPE_MOSTLY_##type;
    FILE_TYPES
#undef X
    return -1;
}

struct pr_quantize_options {
    int file_type, matrix_type, exact_embedding, pure, threads;
    const void *importances;  // {name, data, size}, up to one with no name
};

int pr_quantize(const char *source, const char *target, const struct pr_quantize_options *options) {
    llama_model_quantize_params params = llama_model_quantize_default_params();
    params.ftype = options->file_type;
    params.pure = options->pure;
    params.nthread = options->threads;
    params.allow_requantize = true;
    if (options->exact_embedding) params.token_embedding_type = GGML_TYPE_F32;
#ifdef HAS_llama_model_imatrix_data  // only the bundled engine quantizes
    const struct llama_model_tensor_override every_matrix[] = {{"^(blk|output)\\.", options->matrix_type}, {0}};
    if (options->matrix_type >= 0) params.tt_overrides = every_matrix;
    params.imatrix = options->importances;
#endif
    return (int)llama_model_quantize(source, target, &params);
}

// "GPU" stands for the buffer of the given device.
ggml_backend_buffer_type_t pr_buffer_type(const char *name, int gpu) {
    if (strcmp(name, "GPU") == 0) return ggml_backend_dev_buffer_type(ggml_backend_dev_get(gpu));
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(ggml_backend_dev_get(i));
        if (type && strcmp(ggml_backend_buft_name(type), name) == 0) return type;
    }
    return NULL;
}

struct pr_model_options {
    const int *devices;
    int device_count, gpu_layers, repack, mmap, vocab_only;
    const char *split_mode;
    const float *shares;    // one for each of MAX_DEVICES, or NULL
    const void *overrides;  // {pattern, buffer type}, up to one with no pattern
    const char **metadata;  // the key, the type and the value of each override, up to NULL
};

static struct llama_model_kv_override *metadata_overrides(const char **texts) {
    int count = 0;
    while (texts[3 * count]) count++;
    struct llama_model_kv_override *all = calloc(count + 1, sizeof *all), *each = all;
    for (; *texts; texts += 3, each++) {
        snprintf(each->key, sizeof each->key, "%s", texts[0]);
        switch (texts[1][0]) {
            case 'i': each->tag = LLAMA_KV_OVERRIDE_TYPE_INT, each->val_i64 = atoll(texts[2]); break;
            case 'f': each->tag = LLAMA_KV_OVERRIDE_TYPE_FLOAT, each->val_f64 = atof(texts[2]); break;
            case 'b': each->tag = LLAMA_KV_OVERRIDE_TYPE_BOOL, each->val_bool = texts[2][0] == 't'; break;
            default: each->tag = LLAMA_KV_OVERRIDE_TYPE_STR, snprintf(each->val_str, sizeof each->val_str, "%s", texts[2]);
        }
    }
    return all;
}

struct llama_model *pr_load_model(const char *path, const struct pr_model_options *options) {
    static ggml_backend_dev_t chosen[MAX_DEVICES + 1];  // an empty list, unlike no list, means the CPU alone
    int device_count = options->device_count > MAX_DEVICES ? MAX_DEVICES : options->device_count;
    for (int i = 0; i < device_count; i++) chosen[i] = ggml_backend_dev_get(options->devices[i]);
    chosen[device_count] = NULL;
    struct llama_model_params params = llama_model_default_params();
    params.devices = chosen;
    params.n_gpu_layers = options->gpu_layers;
    params.tensor_split = options->shares;
    params.split_mode = strcmp(options->split_mode, "row") == 0 ? LLAMA_SPLIT_MODE_ROW : LLAMA_SPLIT_MODE_LAYER;
#ifdef HAS_LLAMA_SPLIT_MODE_TENSOR
    if (device_count && strcmp(options->split_mode, "tensor") == 0) params.split_mode = LLAMA_SPLIT_MODE_TENSOR;
#endif
#ifdef HAS_LLAMA_LOAD_MODE_NONE
    if (!options->mmap) params.load_mode = LLAMA_LOAD_MODE_NONE;
#else
    if (!options->mmap) params.use_mmap = false;
#endif
    params.vocab_only = options->vocab_only;
    params.progress_callback = on_load_progress;
#ifdef HAS_use_extra_bufts
    params.use_extra_bufts = options->repack;
#endif
#ifdef HAS_tensor_buft_overrides
    params.tensor_buft_overrides = options->overrides;
#endif
    struct llama_model_kv_override *metadata = metadata_overrides(options->metadata);
    params.kv_overrides = metadata;
    struct llama_model *model = llama_model_load_from_file(path, params);
    free(metadata);
    return model;
}

static bool own_key_is(struct llama_model *model, const char *key, const char *wanted) {
    char architecture[64] = "", name[128], value[16];
    llama_model_meta_val_str(model, "general.architecture", architecture, sizeof architecture);
    snprintf(name, sizeof name, "%s.%s", architecture, key);
    return llama_model_meta_val_str(model, name, value, sizeof value) > 0 && strcmp(value, wanted) == 0;
}

// What the model is, if it does not predict each token from those before it.
const char *pr_if_no_decoder(struct llama_model *model) {
    if (llama_model_has_encoder(model) || !llama_model_has_decoder(model)) return "a model with an encoder";
#ifdef HAS_llama_model_is_diffusion
    if (llama_model_is_diffusion(model)) return "a diffusion model";
#endif
    bool pools = false;
    for (char way[] = "1"; way[0] <= '9'; way[0]++) pools |= own_key_is(model, "pooling_type", way);
    return pools || own_key_is(model, "attention.causal", "false") ? "an embedding model" : NULL;
}

void *pr_load_adapter(struct llama_model *model, const char *path) { return llama_adapter_lora_init(model, path); }

void pr_free_model(struct llama_model *model) { llama_model_free(model); }

struct pr_vocabulary {
    int size, bos, eos, adds_bos, has_tokenizer;
};

void pr_vocabulary(struct llama_model *model, struct pr_vocabulary *out) {
    const struct llama_vocab *vocab = llama_model_get_vocab(model);
    *out = (struct pr_vocabulary){llama_vocab_n_tokens(vocab), llama_vocab_bos(vocab), llama_vocab_eos(vocab),
                                  llama_vocab_get_add_bos(vocab), llama_vocab_type(vocab) != LLAMA_VOCAB_TYPE_NONE};
}

int pr_tokenize(struct llama_model *model, const char *text, int length, bool special, llama_token *tokens, int capacity) {
    return llama_tokenize(llama_model_get_vocab(model), text, length, tokens, capacity, true, special);
}

int pr_token_text(struct llama_model *model, int token, char *text, int capacity) {
    return llama_token_to_piece(llama_model_get_vocab(model), token, text, capacity, 0, true);
}

// ---- dirty memory: the buffers are found through the evaluation callback, and filled between calls

#define MAX_BUFFERS 64
#define NOT_A_NUMBER 0xff  // as every float type reads it
#define FINITE 0x3c        // likewise, also as the scale of a block; llama.cpp needs masked cells to be finite

struct buffers {
    ggml_backend_buffer_t each[MAX_BUFFERS];
    ggml_backend_buffer_type_t types[MAX_BUFFERS];
    int count;
};

struct dirt {
    struct buffers compute, cache;
    ggml_backend_sched_eval_callback on_node;
};

static void note_buffer(struct buffers *list, ggml_backend_buffer_t buffer, bool replaces_its_type) {
    ggml_backend_buffer_type_t type = ggml_backend_buffer_get_type(buffer);
    int at = 0;
    while (at < list->count && (replaces_its_type ? list->types[at] != type : list->each[at] != buffer)) at++;
    if (at == MAX_BUFFERS) return;
    list->each[at] = buffer;
    list->types[at] = type;
    list->count += at == list->count;
}

static void fill(const struct buffers *list, uint8_t value) {
    for (int at = 0; at < list->count; at++) ggml_backend_buffer_clear(list->each[at], value);
}

static bool computes(struct ggml_tensor *tensor);

// A cache is what a node writes to outside the compute buffers. One of those is freed when a graph outgrows it.
static bool on_dirty_node(struct ggml_tensor *tensor, bool asking, void *data) {
    struct dirt *dirt = data;
    for (int i = -1; asking && i < GGML_MAX_SRC; i++) {
        struct ggml_tensor *each = i < 0 ? tensor : tensor->src[i];
        ggml_backend_buffer_t buffer = !each ? NULL : each->view_src ? each->view_src->buffer : each->buffer;
        if (!buffer) continue;
        if (ggml_backend_buffer_get_usage(buffer) == GGML_BACKEND_BUFFER_USAGE_COMPUTE) {
            note_buffer(&dirt->compute, buffer, true);
        } else if (i < 0 && computes(tensor)) {
            note_buffer(&dirt->cache, buffer, false);
        }
    }
    return dirt->on_node ? dirt->on_node(tensor, asking, NULL) : !asking;
}

// The CPU's scratch space, and a compute buffer that has just grown, come from malloc.
static void dirty_new_memory(bool on) {
#ifdef M_PERTURB
    mallopt(M_PERTURB, on ? 0x100 | (NOT_A_NUMBER ^ 0xff) : 0);
#endif
}

// ---- contexts

struct pr_context_options {
    int n_ctx, n_batch, n_ubatch, sequences, threads;
    int flash_attn;  // 1 on, 0 off, -1 the engine's default
    int type_k, type_v, kv_offload, op_offload, heartbeat, timed, kv_unified, swa_full, dirty;
    int rollback;  // how many tokens a recurrent state must be able to take back
    int yarn_orig_ctx;
    float rope_freq_base, rope_freq_scale;  // 0 takes the model's, as does NULL below
    const char *rope_scaling;
    struct llama_adapter_lora *adapter;
};

struct pr_context {
    struct llama_context *llama;
    struct ggml_threadpool *threads;
    struct dirt *dirt;  // only where memory is to be dirty
#ifdef HAS_llama_process
    struct llama_batch_ext *batch;
#else
    struct llama_batch batch;
#endif
};

static void *of_the_cpu(const char *function) {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    return ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), function);
}

// llama.cpp's programs keep one pool for all graphs. Without it ggml makes a new one for each, which is other code.
static struct ggml_threadpool *keep_threads(struct llama_context *llama, const struct pr_context_options *options) {
    struct ggml_threadpool *(*new_pool)(struct ggml_threadpool_params *) = of_the_cpu("ggml_threadpool_new");
    struct ggml_threadpool_params params = ggml_threadpool_params_default(options->threads);
    if (!options->timed) params.poll = 0;  // between graphs, other processes need the cores
    struct ggml_threadpool *pool = new_pool(&params);
    llama_attach_threadpool(llama, pool, NULL);
    return pool;
}

// Writes the sizes that the live context reports back into `options`.
struct pr_context *pr_open_context(struct llama_model *model, struct pr_context_options *options,
                                   ggml_backend_sched_eval_callback on_node) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = options->n_ctx;
    params.n_batch = options->n_batch;
    params.n_ubatch = options->n_ubatch;
    params.n_seq_max = options->sequences;
    params.n_threads = params.n_threads_batch = options->threads;
    params.type_k = options->type_k;
    params.type_v = options->type_v;
    params.offload_kqv = options->kv_offload;
    struct dirt *dirt = options->dirty ? calloc(1, sizeof *dirt) : NULL;
    if (dirt) dirt->on_node = on_node;
    params.cb_eval = dirt ? on_dirty_node : on_node;
    params.cb_eval_user_data = dirt;
    if (options->heartbeat) params.abort_callback = on_abort_query;
    if (options->flash_attn >= 0) {
#ifdef HAS_flash_attn_type
        params.flash_attn_type = options->flash_attn ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
#else
        params.flash_attn = options->flash_attn;
#endif
    }
#ifdef HAS_op_offload
    params.op_offload = options->op_offload;
#endif
#ifdef HAS_swa_full
    params.swa_full = options->swa_full;
#endif
#ifdef HAS_kv_unified
    params.kv_unified = options->kv_unified;
#endif
#ifdef HAS_n_rs_seq
    params.n_rs_seq = options->rollback;
#endif
    params.yarn_orig_ctx = options->yarn_orig_ctx;
    params.rope_freq_base = options->rope_freq_base;
    params.rope_freq_scale = options->rope_freq_scale;
    if (options->rope_scaling) {
        params.rope_scaling_type = strcmp(options->rope_scaling, "yarn") == 0     ? LLAMA_ROPE_SCALING_TYPE_YARN
                                   : strcmp(options->rope_scaling, "linear") == 0 ? LLAMA_ROPE_SCALING_TYPE_LINEAR
                                                                                  : LLAMA_ROPE_SCALING_TYPE_NONE;
    }
    struct llama_context *llama = llama_init_from_model(model, params);
    if (!llama) return free(dirt), NULL;
#ifdef HAS_llama_set_adapters_lora
    if (options->adapter) llama_set_adapters_lora(llama, &options->adapter, 1, &(float){1});
#else
    if (options->adapter) llama_set_adapter_lora(llama, options->adapter, 1);
#endif
    options->n_ctx = llama_n_ctx(llama);
    options->n_batch = llama_n_batch(llama);
    options->n_ubatch = llama_n_ubatch(llama);
    options->sequences = llama_n_seq_max(llama);
    options->threads = llama_n_threads_batch(llama);

    struct pr_context *context = malloc(sizeof *context);
    context->llama = llama;
    context->threads = keep_threads(llama, options);
    context->dirt = dirt;
#ifdef HAS_llama_process
    context->batch = llama_batch_ext_init(llama);
#else
    context->batch = llama_batch_init(options->n_batch, 0, 1);
#endif
    return context;
}

void pr_close_context(struct pr_context *context) {
#ifdef HAS_llama_process
    llama_batch_ext_free(context->batch);
#else
    llama_batch_free(context->batch);
#endif
    llama_free(context->llama);
    ((void (*)(struct ggml_threadpool *))of_the_cpu("ggml_threadpool_free"))(context->threads);
    free(context->dirt);
    free(context);
}

bool pr_has_memory(struct pr_context *context) {
#ifdef HAS_llama_memory_clear
    return llama_get_memory(context->llama) != NULL;
#endif
    return true;
}

void pr_clear(struct pr_context *context) {
#ifdef HAS_llama_memory_clear
    if (context->dirt) fill(&context->dirt->cache, FINITE);
    llama_memory_clear(llama_get_memory(context->llama), !context->dirt);
#else
    llama_kv_self_clear(context->llama);
#endif
}

// As the flags of CacheCan. Only a cache with no recurrent state drops a range of every sequence.
int pr_cache_can(struct pr_context *context) {
    bool shift = false, rewind = false, ranges = false;
#ifdef HAS_llama_memory_clear
    llama_memory_t memory = llama_get_memory(context->llama);
    shift = llama_memory_can_shift(memory);
    rewind = ranges = llama_memory_seq_rm(memory, -1, 1 << 30, (1 << 30) + 1);
#endif
#ifdef HAS_llama_n_rs_seq
    rewind |= llama_n_rs_seq(context->llama) > 0;
#endif
    return shift | rewind << 1 | ranges << 2;
}

// False where the engine says that this model's cache cannot be changed so.
bool pr_edit(struct pr_context *context, const char *action, int sequence, int argument, int start, int stop) {
#ifdef HAS_llama_memory_clear
    llama_memory_t memory = llama_get_memory(context->llama);
    if (strcmp(action, "drop") == 0) return llama_memory_seq_rm(memory, sequence, start, stop);
    if (strcmp(action, "keep") == 0) return llama_memory_seq_keep(memory, sequence), true;
    if (strcmp(action, "clear") == 0) return llama_memory_clear(memory, argument), true;
    if (strcmp(action, "copy") == 0) return llama_memory_seq_cp(memory, argument, sequence, start, stop), true;
    if (strcmp(action, "confirm") == 0) {
        llama_pos first = llama_memory_seq_pos_min(memory, sequence), last = llama_memory_seq_pos_max(memory, sequence);
        return last == argument && first <= last && (first < 0) == (last < 0);
    }
    if (!llama_memory_can_shift(memory)) return false;
    if (strcmp(action, "divide") == 0) return llama_memory_seq_div(memory, sequence, start, stop, argument), true;
    return llama_memory_seq_add(memory, sequence, start, stop, argument), true;
#endif
    return false;
}

// An engine that lacks a form takes the plain one, which holds all that the others do.
static int state_flags(const char *form) {
#ifdef HAS_LLAMA_STATE_SEQ_FLAGS_ON_DEVICE
    if (strcmp(form, "device") == 0) return LLAMA_STATE_SEQ_FLAGS_ON_DEVICE;
#endif
#ifdef HAS_llama_state_seq_get_data_ext
    if (strcmp(form, "partial") == 0) return LLAMA_STATE_SEQ_FLAGS_SWA_ONLY;
#endif
    return 0;
}

// Of one sequence, or with -1 of the whole context. Without a buffer it gives the size of one.
size_t pr_save_state(struct pr_context *context, int sequence, const char *form, uint8_t *state, size_t size) {
    struct llama_context *llama = context->llama;
    if (sequence < 0) return state ? llama_state_get_data(llama, state, size) : llama_state_get_size(llama);
#ifdef HAS_llama_state_seq_get_data_ext
    int flags = state_flags(form);
    if (flags && !state) return llama_state_seq_get_size_ext(llama, sequence, flags);
    if (flags) return llama_state_seq_get_data_ext(llama, state, size, sequence, flags);
#endif
    return state ? llama_state_seq_get_data(llama, state, size, sequence) : llama_state_seq_get_size(llama, sequence);
}

size_t pr_load_state(struct pr_context *context, int sequence, const char *form, const uint8_t *state, size_t size) {
    if (sequence < 0) return llama_state_set_data(context->llama, state, size);
#ifdef HAS_llama_state_seq_get_data_ext
    if (state_flags(form)) return llama_state_seq_set_data_ext(context->llama, state, size, sequence, state_flags(form));
#endif
    return llama_state_seq_set_data(context->llama, state, size, sequence);
}

// Such a file also holds the prompt, for which one token stands.
bool pr_state_file(struct pr_context *context, int sequence, const char *path, bool saving) {
    struct llama_context *llama = context->llama;
    llama_token prompt = 0;
    size_t length;
    if (saving && sequence < 0) return llama_state_save_file(llama, path, &prompt, 1);
    if (saving) return llama_state_seq_save_file(llama, path, sequence, &prompt, 1);
    if (sequence < 0) return llama_state_load_file(llama, path, &prompt, 1, &length);
    return llama_state_seq_load_file(llama, path, sequence, &prompt, 1, &length);
}

struct pr_entry {
    int32_t token, position, sequence, output;
};

int pr_decode(struct pr_context *context, const struct pr_entry *entries, int count, int wait) {
#ifdef HAS_llama_process
    struct llama_batch_ext *batch = context->batch;
    llama_batch_ext_clear(batch);
#else
    struct llama_batch batch = context->batch;
    batch.n_tokens = 0;
#endif
    for (const struct pr_entry *entry = entries; entry < entries + count; entry++) {
#ifdef HAS_llama_process
        int32_t at = llama_batch_ext_add_token(batch, entry->sequence, entry->token);
        if (at < 0) return -1;
        llama_batch_ext_set_pos(batch, at, &entry->position);
        llama_batch_ext_set_output_logits(batch, at, entry->output);
#else
        int32_t at = batch.n_tokens++;
        batch.token[at] = entry->token;
        batch.pos[at] = entry->position;
        batch.n_seq_id[at] = 1;
        batch.seq_id[at][0] = entry->sequence;
        batch.logits[at] = entry->output;
#endif
    }
    struct dirt *dirt = context->dirt;
    if (dirt) dirt->compute.count = 0, dirty_new_memory(true);
#ifdef HAS_llama_process
    int status = llama_process(context->llama, LLAMA_PROCESS_TYPE_DECODE, batch);
#else
    int status = llama_decode(context->llama, batch);
#endif
    if (wait || dirt) llama_synchronize(context->llama);
    if (dirt) dirty_new_memory(false);
    if (dirt && status == 0) fill(&dirt->compute, NOT_A_NUMBER);
    return status;
}

// Waits for the last call, and puts its rows into the order of the batch.
float *pr_logits(struct pr_context *context) { return llama_get_logits(context->llama); }

// ---- graph nodes, as the evaluation callback hands them over

struct pr_tensor {
    const char *op, *name, *type, *buffer;
    int64_t shape[4];
    size_t strides[4], bytes, block_bytes, row_bytes, offset;
    struct ggml_tensor *viewed, *sources[8];
    char parameters[64];
};

// "NONE" for a node on a branch that this batch does not take: its output is stale memory.
const char *pr_op(struct ggml_tensor *tensor) {
#ifdef HAS_GGML_TENSOR_FLAG_COMPUTE
    if (!(tensor->flags & GGML_TENSOR_FLAG_COMPUTE)) return "NONE";
#endif
    return ggml_op_desc(tensor);
}

void pr_describe(struct ggml_tensor *tensor, struct pr_tensor *out) {
    ggml_backend_buffer_t buffer = tensor->view_src ? tensor->view_src->buffer : tensor->buffer;
    out->op = ggml_op_desc(tensor);
    out->name = ggml_get_name(tensor);
    out->type = ggml_type_name(tensor->type);
    out->buffer = buffer ? ggml_backend_buffer_name(buffer) : "";
    out->bytes = ggml_nbytes(tensor);
    out->block_bytes = ggml_type_size(tensor->type);
    out->row_bytes = tensor->ne[0] / ggml_blck_size(tensor->type) * out->block_bytes;
    out->viewed = tensor->view_src;
    out->offset = tensor->view_src ? tensor->view_offs : 0;
    memcpy(out->parameters, tensor->op_params, sizeof out->parameters);
    memcpy(out->sources, tensor->src, sizeof out->sources);
    for (int i = 0; i < 4; i++) {
        out->shape[i] = tensor->ne[i];
        out->strides[i] = tensor->nb[i];
    }
}

// The name of its op as in the enum, with the numbers of that op and of its type.
const char *pr_codes(struct ggml_tensor *tensor, int *codes) {
    codes[0] = tensor->op;
    codes[1] = tensor->type;
    return ggml_op_name(tensor->op);
}

// The seconds that a node takes so many times in a row, on a backend of its own device.
double pr_time_node(struct ggml_tensor *node, int threads, int repeats) {
    static ggml_backend_t backend;
    ggml_backend_buffer_t buffer = node->view_src ? node->view_src->buffer : node->buffer;
    ggml_backend_dev_t device = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(buffer));
    if (!device || strstr(ggml_backend_buffer_name(buffer), "_Host")) device = ggml_backend_dev_by_name("CPU");
    if (backend && ggml_backend_get_device(backend) != device) ggml_backend_free(backend), backend = NULL;
    if (!backend) backend = ggml_backend_dev_init(device, NULL);
    void (*set_threads)(ggml_backend_t, int) =
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), "ggml_backend_set_n_threads");
    if (set_threads) set_threads(backend, threads);
    struct ggml_context *room = ggml_init((struct ggml_init_params){ggml_graph_overhead_custom(repeats, false), NULL, true});
    struct ggml_cgraph *graph = ggml_new_graph_custom(room, repeats, false);
    for (int i = 0; i < repeats; i++) ggml_graph_add_node(graph, node);
    int64_t started = ggml_time_us();
    ggml_backend_graph_compute(backend, graph);
    double seconds = 1e-6 * (ggml_time_us() - started);
    ggml_free(room);
    return seconds;
}

// Its own and those of its inputs, each on a line. It is valid until the next call.
const char *pr_names(struct ggml_tensor *tensor) {
    static char names[9 * (GGML_MAX_NAME + 1)];
    char *end = stpcpy(names, tensor->name);
    for (int i = 0; i < 8; i++) {
        if (tensor->src[i]) end = stpcpy(stpcpy(end, "\n"), tensor->src[i]->name);
    }
    return names;
}

// ---- the census: which op ran on which buffer, with which weight or cache type

#define MAX_CENSUS 1024
static char census[MAX_CENSUS][3][48];
static int census_size;

// A scheduler's copy is named "CUDA0#name#0", and a view "name (view)".
static bool is_weight(const struct ggml_tensor *tensor) {
    const char *found = strstr(tensor->name, ".weight");
    return found && (!found[7] || strchr("# (", found[7]));
}

static bool computes(struct ggml_tensor *tensor) {
    enum ggml_op op = tensor->op;
    return strcmp(pr_op(tensor), "NONE") != 0 && op != GGML_OP_VIEW && op != GGML_OP_RESHAPE &&
           op != GGML_OP_PERMUTE && op != GGML_OP_TRANSPOSE && ggml_nelements(tensor) > 0;
}

static uint64_t mixed(uint64_t hash, const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) hash = (hash ^ ((const uint8_t *)data)[i]) * 0x100000001b3;
    return hash;
}

// A hash of the node's op, parameters, types and sizes.
static uint64_t kind_of(struct ggml_tensor *tensor, bool with_strides) {
    const char *op = ggml_op_desc(tensor);
    uint64_t hash = mixed(mixed(1, op, strlen(op)), tensor->op_params, sizeof tensor->op_params);
    for (int i = -1; i < 8; i++) {
        struct ggml_tensor *each = i < 0 ? tensor : tensor->src[i];
        if (!each) continue;
        hash = mixed(mixed(hash, each->ne, sizeof each->ne), &each->type, sizeof each->type);
        if (with_strides) hash = mixed(hash, each->nb, sizeof each->nb);
    }
    return hash;
}

#define MAX_SHAPES 32749  // a prime, and far more than a case has
static struct { const char *op; uint64_t kind; } shapes[MAX_SHAPES];

static void note_shape(struct ggml_tensor *tensor) {
    uint64_t kind = kind_of(tensor, true), at = kind % MAX_SHAPES;
    for (int tries = 0; tries < MAX_SHAPES && shapes[at].op && shapes[at].kind != kind; tries++) at = (at + 1) % MAX_SHAPES;
    shapes[at].op = ggml_op_desc(tensor);
    shapes[at].kind = kind;
}

// Reports each as "OP hash".
void pr_each_shape(on_text report) {
    for (int at = 0; at < MAX_SHAPES; at++) {
        char text[80];
        if (!shapes[at].op) continue;
        snprintf(text, sizeof text, "%s %llx", shapes[at].op, (unsigned long long)shapes[at].kind);
        report(text);
    }
}

// An evaluation callback that never stops the graph.
bool pr_census_on_node(struct ggml_tensor *tensor, bool asking, void *unused) {
    if (!asking || !computes(tensor)) return !asking;
    if (traced) note_shape(tensor);
    struct ggml_tensor *typed = tensor->op == GGML_OP_FLASH_ATTN_EXT ? tensor->src[1] : NULL;
    for (int i = 0; i < 4 && !typed; i++) {
        if (tensor->src[i] && is_weight(tensor->src[i])) typed = tensor->src[i];
    }
    struct pr_tensor node;
    pr_describe(tensor, &node);
    const char *entry[3] = {node.op, typed ? ggml_type_name(typed->type) : "", node.buffer};
    for (int at = 0; at < census_size; at++) {
        int same = 0;
        while (same < 3 && strncmp(census[at][same], entry[same], sizeof census[0][0] - 1) == 0) same++;
        if (same == 3) return false;
    }
    if (census_size < MAX_CENSUS) {
        for (int i = 0; i < 3; i++) snprintf(census[census_size][i], sizeof census[0][0], "%s", entry[i]);
        census_size++;
    }
    return false;
}

void pr_census_clear(void) {
    census_size = 0;
    if (traced) memset(shapes, 0, sizeof shapes);
}

// Reports the op, the type and the buffer of each entry in turn.
void pr_each_census_field(on_text report) {
    for (int at = 0; at < 3 * census_size; at++) report(census[at / 3][at % 3]);
}

// ---- a node in brief, for planning an audit

struct pr_outline {
    const char *op, *type, *matrix_type, *buffer;  // no op for a node that computes nothing
    uint64_t kind;                                 // a hash of its op, parameters, types and shapes
    int64_t tokens, largest;                       // the latter counts the values of a tensor that is no weight
    struct ggml_tensor *memory, *sources[8];       // the nodes whose output they are, or are a view of
};

static struct ggml_tensor *node_behind(struct ggml_tensor *tensor) {
    tensor = tensor && tensor->view_src ? tensor->view_src : tensor;
    return tensor && tensor->op != GGML_OP_NONE ? tensor : NULL;
}

void pr_outline(struct ggml_tensor *tensor, struct pr_outline *out) {
    out->op = computes(tensor) ? ggml_op_desc(tensor) : NULL;
    if (!out->op) return;
    struct pr_tensor node;
    pr_describe(tensor, &node);
    out->type = node.type;
    out->buffer = node.buffer;
    struct ggml_tensor *matrix = tensor->src[tensor->op == GGML_OP_FLASH_ATTN_EXT];
    out->matrix_type = matrix ? ggml_type_name(matrix->type) : "";
    out->tokens = tensor->ne[tensor->op == GGML_OP_MUL_MAT ? 1 : 2];
    out->memory = node_behind(tensor);
    // SET_ROWS gives the whole cache, of which only the rows that it wrote are widened.
    out->largest = ggml_nelements(tensor) / (tensor->op == GGML_OP_SET_ROWS ? 32 : 1);
    out->kind = kind_of(tensor, false);
    for (int i = 0; i < 8; i++) {
        out->sources[i] = node_behind(tensor->src[i]);
        if (out->sources[i] && ggml_nelements(tensor->src[i]) > out->largest) out->largest = ggml_nelements(tensor->src[i]);
    }
}

// ---- a node's data

// The inputs of a split may still be on their way to the device.
void pr_synchronize(struct pr_context *context) { llama_synchronize(context->llama); }

// A view of a roomy cache can span gigabytes, so the wide gaps between its rows are not read.
static void read_part(struct ggml_tensor *whole, struct ggml_tensor part, char *data, size_t offset) {
    int outer = 1;
    for (int i = 2; i < 4; i++) {
        if (part.ne[i] > 1 && (part.ne[outer] == 1 || part.nb[i] > part.nb[outer])) outer = i;
    }
    struct ggml_tensor slice = part;
    slice.ne[outer] = 1;
    if (part.ne[outer] <= 1 || part.nb[outer] < ggml_nbytes(&slice) + (1 << 20)) {
        return ggml_backend_tensor_get(whole, data + offset, offset, ggml_nbytes(&part));
    }
    for (int64_t at = 0; at < part.ne[outer]; at++) read_part(whole, slice, data, offset + at * part.nb[outer]);
}

void pr_read(struct ggml_tensor *tensor, void *data) { read_part(tensor, *tensor, data, 0); }
void pr_write(struct ggml_tensor *tensor, void *data) { ggml_backend_tensor_set(tensor, data, 0, ggml_nbytes(tensor)); }

bool pr_to_float(int type, const void *data, float *values, int64_t count) {
    ggml_to_float_t convert = ggml_get_type_traits(type)->to_float;
    if (convert) convert(data, values, count);
    return convert != NULL;
}
