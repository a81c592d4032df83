// Keeps Vulkan's compiled pipelines on disk, for all of the engine's processes. It is loaded before the engine.
//
// ggml gives the driver no cache, and NVIDIA's own serves one process at a time, so each of the others would
// compile every shader again. A file's name is only a guess at its pipeline: the driver checks what it is given.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The few types are declared here, so it needs no headers.
struct module_info { int type; const void *next; uint32_t flags; size_t size; const void *code; };
struct constants { uint32_t count; const void *entries; size_t size; const void *data; };
struct stage_info { int type; const void *next; uint32_t flags, stage; uint64_t module; const char *name; const struct constants *constants; };
struct pipeline_info { int type; const void *next; uint32_t flags; struct stage_info stage; uint64_t layout, base; int index; };
struct cache_info { int type; const void *next; uint32_t flags; size_t size; const void *data; };
enum { CACHE_INFO = 17 };
int vkCreatePipelineCache(void *, const struct cache_info *, const void *, uint64_t *);
int vkGetPipelineCacheData(void *, uint64_t, size_t *, void *);
void vkDestroyPipelineCache(void *, uint64_t, const void *);

#define REAL(function) ((__typeof__(function) *)dlsym(dlopen("libvulkan.so.1", RTLD_NOW), #function))

struct kept { uint64_t checksum, size; char data[]; };

static uint64_t hash_of(uint64_t hash, const void *bytes, size_t size) {
    for (size_t at = 0; at < size; at++) hash = (hash ^ ((const uint8_t *)bytes)[at]) * 1099511628211u;
    return hash;
}

// A driver may crash on damaged data, which would look like a fault of the engine.
static struct kept *read_kept(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) return NULL;
    fseek(file, 0, SEEK_END);
    size_t size = ftell(file);
    rewind(file);
    struct kept *kept = size > sizeof *kept ? malloc(size) : NULL;
    int is_whole = kept && fread(kept, size, 1, file) && kept->size == size - sizeof *kept;
    fclose(file);
    if (is_whole && kept->checksum == hash_of(1, kept->data, kept->size)) return kept;
    return free(kept), NULL;
}

static void keep(void *device, uint64_t cache, const char *path, const struct kept *before) {
    size_t size = 0;
    struct kept *kept = REAL(vkGetPipelineCacheData)(device, cache, &size, NULL) ? NULL : malloc(sizeof *kept + size);
    if (kept && !REAL(vkGetPipelineCacheData)(device, cache, &size, kept->data)) {
        kept->size = size, kept->checksum = hash_of(1, kept->data, size);
        char partial[4200];
        snprintf(partial, sizeof partial, "%s.%d.partial", path, getpid());
        FILE *file = before && before->checksum == kept->checksum ? NULL : fopen(partial, "wb");
        if (file) fwrite(kept, sizeof *kept + size, 1, file), fclose(file), rename(partial, path);
    }
    free(kept);
}

static _Thread_local uint64_t last_shader;  // ggml makes a pipeline straight after its shader

int vkCreateShaderModule(void *, const struct module_info *, const void *, uint64_t *);
int vkCreateComputePipelines(void *, uint64_t, uint32_t, const struct pipeline_info *, const void *, uint64_t *);

int pr_kept_vkCreateShaderModule(void *device, const struct module_info *info, const void *allocator, uint64_t *module) {
    last_shader = hash_of(1, info->code, info->size);
    return REAL(vkCreateShaderModule)(device, info, allocator, module);
}

int pr_kept_vkCreateComputePipelines(void *device, uint64_t given, uint32_t count, const struct pipeline_info *infos,
                                     const void *allocator, uint64_t *pipelines) {
    const struct constants *constants = infos->stage.constants;
    uint64_t key = constants ? hash_of(last_shader, constants->data, constants->size) : last_shader, own = 0;
    char path[4096];
    snprintf(path, sizeof path, "%s/%016llx", FOLDER, (unsigned long long)key);
    struct kept *before = read_kept(path);
    struct cache_info info = {.type = CACHE_INFO, .size = before ? before->size : 0, .data = before ? before->data : NULL};
    if (given || REAL(vkCreatePipelineCache)(device, &info, NULL, &own)) own = 0;
    int status = REAL(vkCreateComputePipelines)(device, own ? own : given, count, infos, allocator, pipelines);
    if (own && !status) keep(device, own, path, before);
    if (own) REAL(vkDestroyPipelineCache)(device, own, NULL);
    return free(before), status;
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    if (!strcmp(name, "vkCreateShaderModule")) return pr_kept_vkCreateShaderModule;
    if (!strcmp(name, "vkCreateComputePipelines")) return pr_kept_vkCreateComputePipelines;
    if (!strcmp(name, "vkGetInstanceProcAddr")) return dlsym(RTLD_DEFAULT, name);
    return REAL(vkGetInstanceProcAddr)(instance, name);
}
