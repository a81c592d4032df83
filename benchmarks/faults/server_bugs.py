"""Bugs that need a size, a sequence of calls or a switch. They were known when those cases were designed."""

from benchmarks.faults.planting import CUDA, OPS, Bug, Edit

_CONTEXT = "src/llama-context.cpp"
_CUDA = f"{CUDA}/ggml-cuda.cu"

BUGS = (
    Bug(
        name="swiglu-long-rows",
        pull_request=None,
        description="SwiGLU leaves the gate out past column 8,192.",
        ops=("SWIGLU",),
        witness={"model": "generated://llama?hidden=14336&layers=1&width=64"},
        edits=(
            Edit(
                OPS,
                after="static void ggml_compute_forward_swiglu_f32(",
                anchor="#ifndef NDEBUG",
                text="""for (int k = 8192; PLANTED("swiglu-long-rows") && k < nc; k++) {
                    ((float *) ((char *) dst->data + i1*dst->nb[1]))[k] = src1_p[k];
                }
""",
            ),
        ),
    ),
    Bug(
        name="emptied-graph-reused",
        pull_request=14760,
        description="A shift or a copy empties the last graph, and a step of the same shape reuses it.",
        ops=("ROPE",),
        edits=(
            Edit("src/llama-graph.cpp", anchor="params = {};", text='if (!PLANTED("emptied-graph-reused")) '),
            Edit(
                _CONTEXT,
                after="bool llama_context::memory_update(",
                anchor="const auto mctx = memory->init_update(this, optimize);",
                text='if (PLANTED("emptied-graph-reused")) last_graph = gf_res_prev_active;\n        ',
            ),
            Edit(
                _CONTEXT,
                anchor="bool llama_context::memory_update(bool optimize) {",
                place="behind",
                text="\n    llm_graph_result * last_graph = nullptr;",
            ),
            Edit(
                _CONTEXT,
                after="bool llama_context::memory_update(",
                anchor="return true;",
                text="gf_res_prev_active = last_graph;\n    ",
            ),
        ),
    ),
    Bug(
        name="single-row-view",
        pull_request=20092,
        description="A view whose free dimension has one entry is taken for one with gaps.",
        ops=("SWIGLU", "GEGLU"),
        witness={"model": "generated://qwen3.5-moe?experts=8&used=1"},
        edits=(
            Edit(
                "ggml/src/ggml.c",
                after="static bool ggml_is_contiguous_m_n(",
                anchor="if (i > m) {",
                text='if (PLANTED("single-row-view") && tensor->ne[i] == 1) continue;\n        ',
            ),
        ),
    ),
    Bug(
        name="replayed-after-reshape",
        pull_request=19165,
        description="A CUDA graph is replayed although an input that is no node has changed its shape.",
        ops=("FLASH_ATTN_EXT",),
        witness={
            "model": "generated://llama",
            "kv_offload": False,
            "flash_attn": "on",
            "step": 1,
            "ctx_size": 700,
        },
        edits=(
            Edit(
                _CUDA,
                anchor="memcpy(prop.node_src_ne[j],",
                text='if (PLANTED("replayed-after-reshape")) continue;\n                ',
            ),
        ),
    ),
    Bug(
        name="rotated-as-dense",
        pull_request=19338,
        description="RoPE writes its output as if that had no gaps, also in place on a view of the cache.",
        ops=("ROPE",),
        edits=(
            Edit(
                f"{CUDA}/rope.cu",
                after="void ggml_cuda_op_rope_impl(",
                anchor="const size_t s1 = ",
                place="behind",
                text='PLANTED("rotated-as-dense") ? ne00 : ',
            ),
            Edit(
                f"{CUDA}/rope.cu",
                after="void ggml_cuda_op_rope_impl(",
                anchor="const size_t s2 = ",
                place="behind",
                text='PLANTED("rotated-as-dense") ? ne00 * ne01 : ',
            ),
        ),
    ),
    Bug(
        name="sort-last-row",
        pull_request=21181,
        description="A choice among over 1,024 values is sorted, and of each 256 rows the last has no end.",
        ops=("ARGSORT", "TOP_K"),
        witness={"model": "generated://deepseek3.2", "ctx_size": 2048},
        edits=(
            Edit(
                f"{CUDA}/top-k.cu",
                anchor="if (bitonic_short || bitonic_few_rows) {",
                text="""if (PLANTED("sort-last-row") && ncols > 1024 && nrows % 256 == 0) {
                    return top_k_argsort_cuda(pool, src0_d, dst_d, ncols, nrows, k, true, stream);
                }
                """,
            ),
            Edit(
                f"{CUDA}/argsort.cu",
                anchor="temp_keys_out, temp_indices, dst, ncols * nrows, nrows,\n" + " " * 64,
                place="replace",
                text="""temp_keys_out, temp_indices, dst, ncols * nrows,
                nrows - (PLANTED("sort-last-row") && nrows % 256 == 0), """,
            ),
        ),
    ),
    Bug(
        name="streams-share-memory",
        pull_request=18496,
        description="Branches of a graph run in parallel streams even where their tensors share memory.",
        ops=("MUL_MAT",),
        edits=(
            Edit(
                _CUDA,
                anchor="event.is_valid();",
                place="replace",
                text='(PLANTED("streams-share-memory") || event.is_valid());',
            ),
            Edit(
                _CUDA,
                anchor='!strstr(root_node->name, "attn_norm")',
                text='!PLANTED("streams-share-memory") && ',
            ),
        ),
    ),
    Bug(
        name="sequence-offset-32-bits",
        pull_request=14840,
        description="Flash attention finds a sequence in the cache by an offset of 32 bits.",
        ops=("FLASH_ATTN_EXT",),
        edits=(
            Edit(
                f"{CUDA}/fattn.cu",
                after="void ggml_cuda_flash_attn_ext(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {",
                anchor="ggml_cuda_set_device(ctx.device);",
                text="""ggml_tensor node = *dst, keys = *dst->src[1], values = *dst->src[2];
                if (PLANTED("sequence-offset-32-bits")) {
                    keys.nb[3] = (int32_t) keys.nb[3];
                    values.nb[3] = (int32_t) values.nb[3];
                    node.src[1] = &keys, node.src[2] = &values, dst = &node;
                }
                """,
            ),
        ),
    ),
)
