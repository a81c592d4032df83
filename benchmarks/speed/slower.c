// Stands in front of libggml-base, so it is loaded first. Each call to the engine takes a tenth longer.
#include <dlfcn.h>
#include <time.h>

#include "llama.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int32_t llama_process(struct llama_context *context, enum llama_process_type type, struct llama_batch_ext *batch) {
    static void *real, *synchronize;
    if (!real) {
        void *engine = dlopen("libllama.so.1", RTLD_NOW | RTLD_NOLOAD);
        real = dlsym(engine, __func__), synchronize = dlsym(engine, "llama_synchronize");
    }
    double started = now();
    int32_t status = ((__typeof__(llama_process) *)real)(context, type, batch);
    ((__typeof__(llama_synchronize) *)synchronize)(context);
    for (double end = started + 1.1 * (now() - started); now() < end;) {}
    return status;
}
