// Aborts when an op of ggml's CPU backend writes beyond the scratch space that was planned for its graph.
// Unguarded, that damages the heap, and the process dies later or never. It is loaded before the engine.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "ggml-cpu.h"

#define MARGIN (1 << 16)  // wide, as an op may write only here and there
#define UNTOUCHED 0xfd

static _Thread_local __typeof__(ggml_graph_plan) *real_plan;
static _Thread_local __typeof__(ggml_graph_compute) *real_compute;
static _Thread_local size_t widened;  // the size in the last plan

// The backend calls its own library, which may have been loaded at run time under any name.
static void find_real_functions(void *caller) {
    Dl_info found;
    void *library = dladdr(caller, &found) ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : RTLD_NEXT;
    real_plan = dlsym(library, "ggml_graph_plan");
    real_compute = dlsym(library, "ggml_graph_compute");
}

// The backend allocates the margin, so its own handling of that memory is still tested.
struct ggml_cplan ggml_graph_plan(const struct ggml_cgraph *graph, int threads, struct ggml_threadpool *pool) {
    if (!real_plan) find_real_functions(__builtin_return_address(0));
    struct ggml_cplan plan = real_plan(graph, threads, pool);
    widened = plan.work_size += MARGIN;
    return plan;
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *plan) {
    if (!real_compute) find_real_functions(__builtin_return_address(0));
    if (!widened || plan->work_size != widened) return real_compute(graph, plan);
    plan->work_size -= MARGIN;  // some ops choose their steps by it
    uint8_t *margin = memset(plan->work_data + plan->work_size, UNTOUCHED, MARGIN);
    enum ggml_status status = real_compute(graph, plan);
    if (margin[0] != UNTOUCHED || memcmp(margin, margin + 1, MARGIN - 1)) {
        size_t end = MARGIN;
        while (margin[end - 1] == UNTOUCHED) end--;
        fprintf(stderr, "scratch_guard.c:%d: an op wrote %zu bytes past the CPU's scratch space, for which "
                        "ggml_graph_plan gave %zu\n", __LINE__, end, plan->work_size);
        abort();
    }
    plan->work_size += MARGIN;
    return status;
}
