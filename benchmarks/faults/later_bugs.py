"""Twelve more public llama.cpp bugs, chosen without sight of the zoo and planted again from their fixes."""

from benchmarks.faults.planting import CPU, CUDA, GRAPH, OPS, Bug, Edit

_REPACK = f"{CPU}/repack.cpp"
_ROUTING = f"{CUDA}/topk-moe.cu"
_SCAN = f"{CUDA}/ssm-scan.cu"

BUGS = (
    Bug(
        name="neox-scaled-twice",
        pull_request=7617,
        description="NeoX RoPE applies the frequency scale twice, and gives every pair YaRN's first blend.",
        ops=("ROPE",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_rope_flt(",
                anchor="last_i2 = i2;",
                text="""if (PLANTED("neox-scaled-twice") && mode == GGML_ROPE_TYPE_NEOX) {
                    // A ramp that starts past the row treats every pair like the first.
                    float late_ramp[2] = { (float) ne0, (float) ne0 + 1 };
                    ggml_rope_cache_init(pos[i2] * freq_scale, freq_scale, freq_factors, late_ramp, ne0,
                        ext_factor, attn_factor, cache, sin_sign, theta_scale);
                }
                """,
            ),
        ),
    ),
    Bug(
        name="clamp-one-thread",
        pull_request=11824,
        description="Clamp limits only the rows that fall to the first thread.",
        ops=("CLAMP",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_clamp_f32(",
                anchor="const int ith = params->ith;",
                text="""if (PLANTED("clamp-one-thread") && params->ith > 0) {
                    min = -INFINITY;
                    max = INFINITY;
                }
                """,
            ),
        ),
    ),
    Bug(
        name="scale-bias-operands",
        pull_request=16307,
        description="The vector loop of a scale with a bias multiplies the bias instead of the input.",
        ops=("SCALE",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_scale_f32(",
                anchor="ggml_vec_mad1_f32(nc, y, x, s, b);",
                place="replace",
                text="""const int in_vectors = PLANTED("scale-bias-operands") ? nc & ~31 : 0;
                for (int at = 0; at < in_vectors; at++) {
                    y[at] = fmaf(s, b, x[at]);
                }
                ggml_vec_mad1_f32(nc - in_vectors, y + in_vectors, x + in_vectors, s, b);""",
            ),
        ),
    ),
    Bug(
        name="concat-block-per-element",
        pull_request=25247,
        description="Concatenation of quantised tensors copies a block for each element, far past each row.",
        ops=("CONCAT",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_concat(",
                anchor="const size_t y1 =",
                text="""if (PLANTED("concat-block-per-element") && ggml_is_quantized(dst->type)) {
                    for (int64_t row = 0; row < ne1 * ne2 * ne3; row++) {
                        const int64_t r1 = row % ne1, r2 = row / ne1 % ne2, r3 = row / (ne1 * ne2);
                        char * to = (char *) dst->data + r1 * nb1 + r2 * nb2 + r3 * nb3;
                        for (int64_t r0 = 0; r0 < ne0 && r2 % params->nth == params->ith; r0++) {
                            int64_t at[4] = { r0, r1, r2, r3 };
                            const bool second = at[dim] >= src0->ne[dim];
                            const ggml_tensor * part = second ? src1 : src0;
                            at[dim] -= second ? src0->ne[dim] : 0;
                            const char * from = (const char *) part->data;
                            for (int axis = 0; axis < 4; axis++) {
                                from += at[axis] * part->nb[axis];
                            }
                            memmove(to + r0 * nb0, from, nb0);
                        }
                    }
                    return;
                }
                """,
            ),
        ),
    ),
    Bug(
        name="sgemm-plane-offset",
        pull_request=6710,
        description="The llamafile matmul finds a plane of quantised activations by elements, not blocks.",
        ops=("MUL_MAT",),
        edits=(
            Edit(
                GRAPH,
                anchor="(i12*ne11 + i13*ne12*ne11)*row_size,",
                place="replace",
                text="""(PLANTED("sgemm-plane-offset") && ggml_is_quantized(vec_dot_type)
                    ? (i12 * nb12 + i13 * nb13) / nb10 * ggml_type_size(vec_dot_type)
                    : (i12 * ne11 + i13 * ne12 * ne11) * row_size),""",
            ),
        ),
    ),
    Bug(
        name="repacked-first-plane",
        pull_request=17241,
        description="A repacked matmul computes only the first plane of three-dimensional activations.",
        ops=("MUL_MAT",),
        edits=(
            Edit(
                _REPACK,
                anchor="int64_t nchunk1 = ne12;",
                place="replace",
                text='int64_t nchunk1 = PLANTED("repacked-first-plane") ? 1 : ne12;',
            ),
        ),
    ),
    Bug(
        name="repacked-short-chunks",
        pull_request=17526,
        description="A repacked matmul with few rows for each thread never computes its last rows.",
        ops=("MUL_MAT",),
        edits=(
            Edit(
                _REPACK,
                anchor="(nr0 + nth - 1) / nth >= min_chunk_size",
                place="replace",
                text='(PLANTED("repacked-short-chunks") || (nr0 + nth - 1) / nth >= min_chunk_size)',
            ),
        ),
    ),
    Bug(
        name="routing-first-weight",
        pull_request=16711,
        description="Fused routing normalises the weight of the first chosen expert only.",
        ops=("TOPK_MOE",),
        edits=(
            Edit(_ROUTING, anchor="int  n_group_used;", place="behind", text="\n    bool slot_by_lane;"),
            Edit(
                _ROUTING,
                anchor="output_weights[i] *= inv_sum;",
                text="if (!config.slot_by_lane || i == (int) threadIdx.x) ",
            ),
            Edit(
                _ROUTING,
                anchor="topk_moe_config config;",
                place="behind",
                text='\n    config.slot_by_lane = PLANTED("routing-first-weight");',
            ),
        ),
    ),
    Bug(
        name="offloaded-padding",
        pull_request=13320,
        description="A quantised matmul reads uncleared padding behind weights that were copied in for it.",
        ops=("MUL_MAT", "MUL_MAT_ID"),
        witness={"model": "generated://llama?width=320&hidden=352", "quantize": "Q4_0", "gpu_layers": 0},
        edits=(
            Edit(
                f"{CUDA}/mmq.cu",
                anchor="size_alloc > size_data",
                text='!PLANTED("offloaded-padding") && ',
            ),
        ),
    ),
    Bug(
        name="gate-overwrites-input",
        pull_request=21566,
        description="The gate and up products of one token are fused even if the result overlaps an input.",
        ops=("MUL_MAT_FUSION",),
        edits=tuple(
            Edit(
                f"{CUDA}/ggml-cuda.cu",
                anchor=f"if (ggml_cuda_should_fuse_mul_mat(ffn_up, ffn_gate, glu{biases})) {{",
                place="behind",
                text="""
                if (PLANTED("gate-overwrites-input") && glu->ne[ffn_up->op == GGML_OP_MUL_MAT ? 1 : 2] == 1) {
                    return true;
                }""",
            )
            for biases in ("", ", ffn_up_bias, ffn_gate_bias")
        ),
    ),
    Bug(
        name="scan-barriers",
        pull_request=24360,
        description="The Mamba-1 scan refills shared memory while other warps may still be reading it.",
        ops=("SSM_SCAN",),
        witness={"model": "generated://recurrent?width=2048", "quantize": "F16", "ctx_size": 2048},
        edits=(
            # The sign of the token count carries the switch into the kernel.
            Edit(
                _SCAN,
                anchor="switch (n_tok)",
                place="replace",
                text="""const int64_t tokens = n_tok;
                const int64_t n_tok = PLANTED("scan-barriers") ? -tokens : tokens;
                switch (tokens)""",
            ),
            Edit(
                _SCAN,
                anchor="L_template == 0 ? L_param : L_template;",
                place="replace",
                text="L_template == 0 ? (L_param < 0 ? -L_param : L_param) : L_template;",
            ),
            Edit(_SCAN, anchor="Load(A_block, regA);\n    ", place="behind", text="if (L_param >= 0) "),
            Edit(_SCAN, anchor="threadIdx.x] = sumf;\n        ", place="behind", text="if (L_param >= 0) "),
        ),
    ),
    Bug(
        name="quantised-cache-streams",
        pull_request=14822,
        description="Flash attention aborts on a quantised cache with gaps between its sequences.",
        ops=("FLASH_ATTN_EXT",),
        witness={
            **{"model": "generated://llama", "quantize": "F16", "flash_attn": "on", "chunks": 2},
            **{"ctx_size": 512, "ubatch_size": 128, "cache_type_k": "q8_0", "cache_type_v": "q8_0"},
        },
        edits=(
            Edit(
                f"{CUDA}/convert.cu",
                anchor="ggml_get_to_fp16_nc_cuda(ggml_type type) {",
                place="behind",
                text="""
                if (PLANTED("quantised-cache-streams") && ggml_is_quantized(type)) {
                    GGML_ABORT("cannot convert a quantised tensor with gaps");
                }""",
            ),
        ),
    ),
)
