// Aborts when an op of ggml's CPU backend writes past the scratch space that was planned for it.
// Unguarded, that damages the heap, and the process dies later or never. It is loaded before the engine.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "ggml-cpu.h"

#define MARGIN (1 << 16)  // wide, as an op may write only here and there
#define UNTOUCHED 0xfd
#define REAL(function) ((__typeof__(function) *)dlsym(backend, #function))

bool guarding = true;

// A graph gets the space of its neediest op, which hides the faults of the others. But nodes that run alone
// are not fused, so pplreg turns this off wherever it uses the numbers.
bool each_node_alone = true;

static _Thread_local void *backend;
static _Thread_local size_t widened;  // the size in the last plan

// The backend calls its own library, which may have been loaded at run time under any name.
static void find_backend(void *caller) {
    Dl_info found;
    if (!backend && dladdr(caller, &found)) backend = dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (!backend) backend = RTLD_NEXT;
}

// The backend allocates the margin, so its own handling of that memory is still tested.
struct ggml_cplan ggml_graph_plan(const struct ggml_cgraph *graph, int threads, struct ggml_threadpool *pool) {
    find_backend(__builtin_return_address(0));
    struct ggml_cplan plan = REAL(ggml_graph_plan)(graph, threads, pool);
    widened = plan.work_size += MARGIN;
    return plan;
}

static enum ggml_status compute_guarded(struct ggml_cgraph *graph, struct ggml_cplan plan) {
    uint8_t *margin = memset(plan.work_data + plan.work_size, UNTOUCHED, MARGIN);
    enum ggml_status status = REAL(ggml_graph_compute)(graph, &plan);
    if (margin[0] == UNTOUCHED && !memcmp(margin, margin + 1, MARGIN - 1)) return status;
    size_t end = MARGIN;
    while (margin[end - 1] == UNTOUCHED) end--;
    bool is_alone = REAL(ggml_graph_n_nodes)(graph) == 1;
    fprintf(stderr, "scratch_guard.c:%d: %s wrote up to %zu bytes past its scratch space, for which ggml_graph_plan gave %zu\n",
            __LINE__, is_alone ? REAL(ggml_op_desc)(REAL(ggml_graph_node)(graph, 0)) : "an op", end, plan.work_size);
    abort();
}

static enum ggml_status compute_each_alone(struct ggml_cgraph *graph, struct ggml_cplan whole) {
    struct ggml_context *room = REAL(ggml_init)((struct ggml_init_params){.mem_size = 1 << 12, .no_alloc = true});
    struct ggml_cgraph *alone = REAL(ggml_new_graph_custom)(room, 1, false);
    enum ggml_status status = GGML_STATUS_SUCCESS;
    for (int at = 0, count = REAL(ggml_graph_n_nodes)(graph); at < count && status == GGML_STATUS_SUCCESS; at++) {
        struct ggml_tensor *node = REAL(ggml_graph_node)(graph, at);
        if (node->op == GGML_OP_RESHAPE || node->op == GGML_OP_VIEW || node->op == GGML_OP_PERMUTE) continue;
        REAL(ggml_graph_clear)(alone);
        REAL(ggml_graph_add_node)(alone, node);
        struct ggml_cplan own = REAL(ggml_graph_plan)(alone, whole.n_threads, whole.threadpool), plan = whole;
        if (own.work_size <= whole.work_size) plan.work_size = own.work_size, plan.n_threads = own.n_threads;
        status = compute_guarded(alone, plan);
    }
    REAL(ggml_free)(room);
    return status;
}

enum ggml_status ggml_graph_compute(struct ggml_cgraph *graph, struct ggml_cplan *given) {
    find_backend(__builtin_return_address(0));
    if (!widened || given->work_size != widened) return REAL(ggml_graph_compute)(graph, given);
    struct ggml_cplan plan = *given;
    plan.work_size -= MARGIN;  // some ops choose their steps by it
    if (!guarding) return REAL(ggml_graph_compute)(graph, &plan);
    return each_node_alone ? compute_each_alone(graph, plan) : compute_guarded(graph, plan);
}
