// Tells which code ran. It is compiled with one of CUDA, VULKAN, FUSED or MARKS defined, and loaded before the engine.
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef void (*on_text)(const char *);

#ifdef MARKS  // the including file defines pr_mark_N for each traced block of the host's code

static char marks[MARKS];

// Reading first keeps threads from fighting over the cache line.
#define MARK(number) void pr_mark_##number(void) { if (!marks[number]) marks[number] = 1; }

void pr_each_sign(on_text report) {
    for (int at = 0; at < MARKS; at++) {
        char sign[16];
        if (marks[at]) sprintf(sign, "#%d", at), report(sign);
        marks[at] = 0;
    }
}

#else

#include <pthread.h>

#define SLOTS (1 << 15)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct sign {
    char *text;
    int seen;
} signs[SLOTS];

static struct sign *sign_of(const char *text) {
    uint64_t at = 1;
    for (const char *letter = text; *letter; letter++) at = at * 1099511628211u + *letter;
    pthread_mutex_lock(&lock);
    while (signs[at %= SLOTS].text && strcmp(signs[at].text, text)) at++;
    if (!signs[at].text) signs[at].text = strdup(text);
    pthread_mutex_unlock(&lock);
    return &signs[at];
}

// Reports the signs that were seen since it was last called.
void pr_each_sign(on_text report) {
    for (struct sign *each = signs; each < signs + SLOTS; each++) {
        if (each->seen) report(each->text);
        each->seen = 0;
    }
}

#endif

#ifdef FUSED  // it lists the exported functions of LIBRARY to stand in front of, which take only pointers

#include <dlfcn.h>

#define X(name) void name(void *a, void *b, void *c, void *d, void *e, void *f) { \
    static __typeof__(name) *real;                                                \
    if (!real) real = dlsym(dlopen(LIBRARY, RTLD_NOW | RTLD_NOLOAD), #name);      \
    sign_of(#name)->seen = 1;                                                     \
    real(a, b, c, d, e, f);                                                       \
}
FUSED

#endif

#ifdef CUDA

#include <cupti.h>

static void CUPTIAPI on_launch(void *unused, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data) {
    const CUpti_CallbackData *call = data;
    if (call->callbackSite == CUPTI_API_ENTER && call->symbolName) sign_of(call->symbolName)->seen = 1;
}

// The driver calls it, as CUDA_INJECTION64_PATH names this library.
int InitializeInjection(void) {
    const CUpti_CallbackId launches[] = {
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel,            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz,
        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx,          CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz,
        CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel, CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz,
    };
    CUpti_SubscriberHandle subscriber;
    if (cuptiSubscribe(&subscriber, on_launch, NULL) != CUPTI_SUCCESS) return 1;
    for (size_t i = 0; i < sizeof launches / sizeof *launches; i++) {
        cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, launches[i]);
    }
    return 1;
}

#endif

#ifdef VULKAN  // it stands in front of the loader; the few types are declared here, so it needs no headers

#include <dlfcn.h>

struct module_info { int type; const void *next; uint32_t flags; size_t size; const uint32_t *code; };
struct stage_info { int type; const void *next; uint32_t flags, stage; uint64_t module; const void *name, *constants; };
struct pipeline_info { int type; const void *next; uint32_t flags; struct stage_info stage; uint64_t layout, base; int index; };

// ggml patches a shader's declarations and loop hints before use, so only what its functions do is hashed.
const char *pr_shader_sign(const uint32_t *code, size_t size) {
    enum { EXTENDED = 12, FUNCTION = 54, HEADER_WORDS = 5 };
    static _Thread_local char text[32];
    uint64_t hash = 0;
    for (size_t at = HEADER_WORDS; at < size / 4 && code[at] >> 16; at += code[at] >> 16) {
        uint32_t opcode = code[at] & 0xffff;
        if (hash || opcode == FUNCTION) hash = hash * 1099511628211u + opcode + (opcode == EXTENDED ? code[at + 4] << 16 : 0);
    }
    sprintf(text, "shader-%016llx", (unsigned long long)hash);
    return text;
}

static struct { uint64_t handle; struct sign *sign; } handles[SLOTS];  // of modules and of pipelines
static int handle_count;

static void remember(uint64_t handle, struct sign *sign) {
    pthread_mutex_lock(&lock);
    if (handle_count < SLOTS) handles[handle_count].handle = handle, handles[handle_count++].sign = sign;
    pthread_mutex_unlock(&lock);
}

static struct sign *recall(uint64_t handle) {
    int at = handle_count;
    while (at && handles[at - 1].handle != handle) at--;
    return at ? handles[at - 1].sign : NULL;
}

#define REAL(function) ((__typeof__(function) *)dlsym(dlopen("libvulkan.so.1", RTLD_NOW), #function))

// pipelines.c stands between this and the loader.
#define KEPT(function) ((__typeof__(function) *)dlsym(RTLD_DEFAULT, "pr_kept_" #function))

int vkCreateShaderModule(void *device, const struct module_info *info, const void *allocator, uint64_t *module) {
    int status = KEPT(vkCreateShaderModule)(device, info, allocator, module);
    if (!status) remember(*module, sign_of(pr_shader_sign(info->code, info->size)));
    return status;
}

int vkCreateComputePipelines(void *device, uint64_t cache, uint32_t count, const struct pipeline_info *infos,
                             const void *allocator, uint64_t *pipelines) {
    int status = KEPT(vkCreateComputePipelines)(device, cache, count, infos, allocator, pipelines);
    for (uint32_t i = 0; !status && i < count; i++) remember(pipelines[i], recall(infos[i].stage.module));
    return status;
}

void vkCmdBindPipeline(void *commands, int point, uint64_t pipeline) {
    struct sign *sign = recall(pipeline);
    if (sign) sign->seen = 1;
    REAL(vkCmdBindPipeline)(commands, point, pipeline);
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    if (!strcmp(name, "vkCreateShaderModule")) return vkCreateShaderModule;
    if (!strcmp(name, "vkCreateComputePipelines")) return vkCreateComputePipelines;
    if (!strcmp(name, "vkCmdBindPipeline")) return vkCmdBindPipeline;
    if (!strcmp(name, "vkGetInstanceProcAddr")) return vkGetInstanceProcAddr;
    return REAL(vkGetInstanceProcAddr)(instance, name);
}

#endif
