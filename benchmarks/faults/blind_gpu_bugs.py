"""The rest of the blind sample, in the order of drawing.py with the seed 20261230."""

from benchmarks.faults.planting import CPU, CUDA, GRAPH, Bug, Edit

_CUDA = f"{CUDA}/ggml-cuda.cu"
_ATTENTION = f"{CUDA}/fattn-mma-f16.cuh"
# The scores of the narrow tiles and of the wide ones, each with its column and its place among the keys.
_SCORES = (
    ("KQ_C[k0/(np*T_C_KQ::I)].x[l]", "l % 2", "get_i"),
    ("KQ_C[(k0/(np*T_C_KQ::J))].x[l]", "l / 2 % 2", "get_j"),
)
# Level attention over 2,048 keys, whose values add up to about four times the largest half.
_LARGE_SUMS = {
    "model": "generated://llama?layers=1&heads=64&sharpness=0.01&magnitude=140",
    "flash_attn": "on",
    "ctx_size": 2048,
}


def _in_attention(name: str) -> tuple[Edit, ...]:
    """Give the attention kernels the switch, as a variable with underscores for its hyphens."""
    variable = name.replace("-", "_")
    declaration = f"""
    static __constant__ bool {variable};
    static void send_{variable}(cudaStream_t stream) {{
        static const bool on = PLANTED("{name}");
        static const bool sent = on &&
            cudaMemcpyToSymbolAsync({variable}, &on, 1, 0, cudaMemcpyHostToDevice, stream) == cudaSuccess;
        GGML_ASSERT(sent == on);
    }}"""
    return (
        Edit(_ATTENTION, anchor="using namespace ggml_cuda_mma;", place="behind", text=declaration),
        Edit(_ATTENTION, anchor="const bool async_kv_preload", text=f"send_{variable}(ctx.stream());\n    "),
    )


def _headroom(name: str, offset: str) -> tuple[Edit, ...]:
    edits = _in_attention(name)
    for score, _, _ in _SCORES:
        choice = f"({name.replace('-', '_')} ? {offset} : "
        edits += (
            Edit(_ATTENTION, anchor=f"fmaxf(KQ_max_new[KQ_idx], {score} + ", place="behind", text=choice),
            Edit(_ATTENTION, anchor=f"{score} + FATTN_KQ_MAX_OFFSET", place="behind", text=")"),
        )
    return edits


CUDA_BUGS = (
    Bug(
        name="barrier-of-some-warps",
        pull_request=13469,
        description="Only the warps that combine attention's results reach a barrier, so the rest run ahead.",
        ops=("FLASH_ATTN_EXT",),
        witness={"model": "generated://deepseek2?heads=16", "flash_attn": "on", "step": 1, "ctx_size": 128},
        edits=(
            *_in_attention("barrier-of-some-warps"),
            Edit(
                _ATTENTION,
                anchor="__syncthreads();\n\n        if (threadIdx.y % np == 0) {\n            // Write back",
                text="if (!barrier_of_some_warps || threadIdx.y % np == 0) ",
            ),
        ),
    ),
    Bug(
        name="padding-in-maximum",
        pull_request=18487,
        description="Attention counts the zeros behind its last key when it looks for the largest score.",
        ops=("FLASH_ATTN_EXT",),
        witness={"model": "generated://minimax3?indexer_top=3", "flash_attn": "on", "step": 1}
        | {"ctx_size": 256, "score_from": 0},
        edits=(
            *_in_attention("padding-in-maximum"),
            *(
                Edit(
                    _ATTENTION,
                    anchor=f"{score} + FATTN_KQ_MAX_OFFSET);\n                }}",
                    place="behind",
                    text=f""" else if (padding_in_maximum && k0 + T_C_KQ::{key}(l) < k_VKQ_sup) {{
                    KQ_max_new[{column}] = fmaxf(KQ_max_new[{column}], {score} + FATTN_KQ_MAX_OFFSET);
                }}""",
                )
                for score, column, key in _SCORES
            ),
        ),
    ),
    Bug(
        name="sums-without-headroom",
        pull_request=17746,
        description="Attention's sums in half precision have no headroom, so large ones overflow.",
        ops=("FLASH_ATTN_EXT",),
        witness=_LARGE_SUMS,
        edits=_headroom("sums-without-headroom", "0.0f"),
    ),
    Bug(
        name="half-product-misplaced",
        pull_request=11396,
        description="A cuBLAS matmul in half precision takes its result from a buffer that it never wrote.",
        ops=("MUL_MAT", "MUL_MAT_ID"),
        witness={"model": "generated://llama", "quantize": "F16"},
        edits=(
            Edit(
                _CUDA,
                after="void ggml_cuda_mul_mat_cublas_impl(",
                anchor="// broadcast factors",
                text="""if (PLANTED("half-product-misplaced") && compute_type == GGML_TYPE_F16 &&
                    ne12 * ne13 == 1 && ggml_is_contiguous(src0)) {
                    dst_ptr = (char *) dst_ddf;
                }
                """,
            ),
        ),
    ),
    Bug(
        name="quantising-grid-limit",
        pull_request=13537,
        description="Quantised experts crash once tokens times used experts exceed a grid's 65,535 rows.",
        ops=("MUL_MAT_ID", "MUL_MAT"),
        witness={"model": "generated://qwen3-moe?used=32", "quantize": "Q8_0"}
        | {"ctx_size": 2048, "ubatch_size": 2048},
        edits=tuple(
            Edit(
                f"{CUDA}/quantize.cu",
                after=f"void {function}(",
                anchor=f"const dim3 num_blocks({first}, ",
                place="behind",
                text=f'PLANTED("quantising-grid-limit") && {rows} > 65535 ? {rows} : ',
            )
            for function, first, rows in (
                ("quantize_mmq_q8_1_cuda", "ne1", "ne1"),
                ("quantize_scatter_mmq_q8_1_cuda", "n_tokens", "nrows_dst"),
            )
        ),
    ),
    Bug(
        name="sums-with-little-headroom",
        pull_request=18614,
        description="Attention's sums in half precision have a headroom of two, where a model needs eight.",
        ops=("FLASH_ATTN_EXT",),
        witness=_LARGE_SUMS,
        edits=_headroom("sums-with-little-headroom", "0.6931f"),
    ),
    Bug(
        name="mask-read-in-pairs",
        pull_request=17891,
        description="Attention reads its mask in pairs, which are misaligned for an odd number of keys.",
        ops=("FLASH_ATTN_EXT",),
        witness={"model": "generated://minimax3?heads=128&kv_heads=4&indexer_block=17&indexer_top=15"}
        | {"flash_attn": "on", "step": 1, "ctx_size": 256, "chunks": 8},
        edits=(
            *_in_attention("mask-read-in-pairs"),
            Edit(
                _ATTENTION,
                anchor="flash_attn_ext_f16_load_mask<ncols1, nwarps, nbatch_fa, use_cp_async, oob_check, "
                "use_sparse>\n                (mask_h, tile_mask, stride_mask, k_VKQ_0,",
                text="""const bool whole = !last_iter || k_VKQ_sup % nbatch_fa == 0;
                if (oob_check && !use_sparse && mask_read_in_pairs && whole) {
                    flash_attn_ext_f16_load_mask<ncols1, nwarps, nbatch_fa, false, false, false>(
                        mask_h, tile_mask, stride_mask, k_VKQ_0, nbatch_fa, jt * ncols1, ne01, indices);
                } else """,
            ),
        ),
    ),
    Bug(
        name="sorting-grid-limit",
        pull_request=16849,
        description="A sort of over 65,535 rows crashes, as the groups of experts need in a large batch.",
        ops=("ARGSORT", "TOP_K", "TOPK_MOE"),
        witness={"model": "generated://deepseek3?groups=32", "score_from": 0}
        | {"ctx_size": 2560, "batch_size": 2560, "ubatch_size": 2560},
        edits=(
            Edit(
                f"{CUDA}/argsort.cu",
                after="void argsort_f32_i32_cuda_bitonic(",
                anchor="block_nums(nrows, ",
                place="behind",
                text='PLANTED("sorting-grid-limit") && nrows > 65535 ? nrows : ',
            ),
            # The choice of groups was not yet fused, so it was always sorted.
            Edit(
                _CUDA,
                after="static bool ggml_cuda_topk_moe_group_fusion(",
                anchor="const int n_groups     =",
                text='if (PLANTED("sorting-grid-limit") && ggml_nrows(nodes[0]) > 65535) return false;\n    ',
            ),
        ),
    ),
    Bug(
        name="pointers-in-one-block",
        pull_request=16744,
        description="A batched cuBLAS matmul finds its matrices in one block, and crashes past 1,024.",
        ops=("MUL_MAT",),
        witness={"model": "generated://llama?heads=64&head_size=32", "flash_attn": "off"}
        | {"ctx_size": 64, "ubatch_size": 2048, "chunks": 32},
        edits=(
            Edit(
                _CUDA,
                anchor="k_compute_batched_ptrs<<<grid_dims, block_dims,",
                place="replace",
                text="""bool in_one = PLANTED("pointers-in-one-block") && !ggml_is_quantized(src0->type);
                k_compute_batched_ptrs<<<in_one ? dim3(1) : grid_dims,
                    in_one ? dim3(ne13, ne12) : block_dims,""",
            ),
        ),
    ),
)

HOST_BUGS = (
    Bug(
        name="no-fallback-with-weights",
        needs_gpu=True,
        pull_request=15118,
        description="The CPU refuses an op with a weight on the GPU, so one that the GPU lacks crashes.",
        ops=("FLASH_ATTN_EXT",),
        witness={"model": "generated://gpt-oss", "flash_attn": "on"}
        | {"cache_type_k": "iq4_nl", "cache_type_v": "iq4_nl"},
        edits=(
            Edit(
                f"{CPU}/ggml-cpu.cpp",
                after="static bool ggml_backend_cpu_device_supports_op(",
                anchor="switch (op->op) {",
                text="""for (const ggml_tensor * input : op->src) {
                    if (!PLANTED("no-fallback-with-weights") || !input || !input->buffer) continue;
                    if (!ggml_backend_buffer_is_host(input->buffer)) return false;
                }
                """,
            ),
        ),
    ),
    Bug(
        name="lone-thread-share",
        needs_gpu=True,
        pull_request=9538,
        description="A graph planned for one thread of a larger pool computes only that thread's share.",
        ops=("GET_ROWS",),
        edits=(
            Edit(
                GRAPH,
                anchor="atomic_store_explicit(&threadpool->n_graph, 1,",
                place="replace",
                text="""const int before = threadpool->n_graph ? threadpool->n_graph : threadpool->n_threads;
                atomic_store_explicit(&threadpool->n_graph, PLANTED("lone-thread-share") ? before : 1,""",
            ),
            # A lookup of any size was planned for one thread.
            Edit(GRAPH, anchor="ggml_nelements(node) >= 262144", text='!PLANTED("lone-thread-share") && '),
        ),
    ),
    Bug(
        name="packed-rows-old-stride",
        needs_gpu=True,
        pull_request=10021,
        description="A quantised matmul packs the rows of a view, and then reads them with the old stride.",
        ops=("MUL_MAT",),
        witness={"model": "generated://llama", "flash_attn": "off", "cache_type_k": "q8_0"},
        edits=(
            Edit(
                f"{CUDA}/mmq.cu",
                anchor="const mmq_args args = {\n            src0_d,",
                text="""const size_t row = ggml_row_size(src0->type, ne00), plane = ne01 * row;
                const bool packs = PLANTED("packed-rows-old-stride") && nb01 != row;
                ggml_cuda_pool_alloc<char> packed(ctx.pool());
                if (packs) {
                    packed.alloc(ggml_nbytes(src0));
                    for (int64_t at = 0; at < ne02 * ne03; at++) {
                        const char * from = src0_d + at % ne02 * nb02 + at / ne02 * nb03;
                        CUDA_CHECK(cudaMemcpy2DAsync(packed.ptr + at * plane, row, from, nb01, row, ne01,
                            cudaMemcpyDeviceToDevice, stream));
                    }
                    src0_d = packed.ptr;
                }
                const int64_t s02 = (packs ? plane : nb02) / ts_src0;
                const int64_t s03 = (packs ? plane * ne02 : nb03) / ts_src0;
                """,
            ),
            # There was no kernel yet for a few columns: past eight, all took this one.
            Edit(
                _CUDA,
                anchor="ggml_cuda_should_use_mmq_few(src0, src1, nullptr, cc);\n    if (!use_mmq_few &&",
                text="""!(PLANTED("packed-rows-old-stride") && ne11 > MMVQ_MAX_BATCH_SIZE &&
                    nb01 != ggml_row_size(src0->type, ne00)) && """,
            ),
        ),
    ),
)

BUGS = (*CUDA_BUGS, *HOST_BUGS)
