"""Ten deterministic faults, and five harmless changes that alter bits.

On x86-64 with AVX2, Q4_0 and Q4_K weights take the repacked kernels. Other weights take the tiled matmul
(K types, from 8 tokens), llamafile's sgemm (F16 and Q8_0, from 2 tokens) or else vec_dot.
"""

from benchmarks.faults.planting import CPU, GRAPH, OPS, Change, Edit, after_node

_VEC = f"{CPU}/vec.cpp"
_RMS_NORM = "void ggml_compute_forward_rms_norm_f32("

_FAULTS = (
    Change(
        name="rms-norm-tail",
        kind="fault",
        area="norm",
        description="RMS norm leaves the last 8 elements out of the sum of squares, fused or not.",
        ops=("RMS_NORM",),
        edits=(
            Edit(
                OPS,
                after=_RMS_NORM,
                anchor="const float mean ",
                text="""if (PLANTED("rms-norm-tail") && ne00 > 8) {
                    for (int64_t i00 = ne00 - 8; i00 < ne00; i00++) {
                        sum -= (ggml_float)(x[i00] * x[i00]);
                    }
                }
                """,
            ),
        ),
    ),
    Change(
        name="norm-epsilon",
        kind="fault",
        area="norm",
        description="Layer norm uses an epsilon of 1e-3 in place of the model's.",
        ops=("NORM",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_norm_f32(",
                anchor="GGML_ASSERT(eps >= 0.0f);",
                text='if (PLANTED("norm-epsilon")) { eps = 1e-3f; }\n',
            ),
        ),
    ),
    Change(
        name="rope-far-position",
        kind="fault",
        area="rope",
        description="RoPE is off by one position from position 1024 on.",
        ops=("ROPE",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_rope_flt(",
                anchor="p = pos[i2]",
                place="behind",
                text=' + (PLANTED("rope-far-position") && pos[i2] >= 1024)',
            ),
        ),
    ),
    Change(
        name="softmax-cutoff",
        kind="fault",
        area="softmax",
        description="Softmax gives no weight to scores more than 8 below the largest.",
        ops=("SOFT_MAX",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_soft_max_f32(",
                anchor="ggml_float sum =",
                text="""if (PLANTED("softmax-cutoff")) {
                    for (int64_t i = 0; i < ne00; i++) {
                        wp[i] = wp[i] < max - 8.0f ? -INFINITY : wp[i];
                    }
                }
                """,
            ),
        ),
    ),
    Change(
        name="swiglu-cutoff",
        kind="fault",
        area="activation",
        description="SwiGLU returns 0 for gates below -5, as a lookup table with too short a range would.",
        ops=("SWIGLU",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_swiglu_f32(",
                anchor="ggml_vec_swiglu_f32(",
                text="""if (PLANTED("swiglu-cutoff")) {
                    // One vector at a time, as the output may share memory with either input.
                    float * y = (float *) ((char *) dst->data + i1*dst->nb[1]);
                    for (int i = 0; i < nc; i += 8) {
                        const int n = MIN(8, nc - i);
                        float gate[8];
                        for (int j = 0; j < n; j++) {
                            gate[j] = src0_p[i + j] < -5.0f ? 0.0f : src0_p[i + j];
                        }
                        ggml_vec_swiglu_f32(n, y + i, gate, src1_p + i);
                    }
                    continue;
                }
                """,
            ),
        ),
    ),
    Change(
        name="flash-rescale",
        kind="fault",
        area="flash attention",
        description="Tiled flash attention skips the rescaling when the running maximum grows by under 0.25.",
        ops=("FLASH_ATTN_EXT",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_flash_attn_ext_tiled(",
                anchor="if (Mnew > Mold",
                place="behind",
                text=' && !(PLANTED("flash-rescale") && Mnew - Mold < 0.25f)',
            ),
        ),
    ),
    Change(
        name="cache-scale",
        kind="fault",
        area="cache",
        description="Writes to a q8_0 cache store each block's scale as max/128 in place of max/127.",
        ops=("SET_ROWS",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_set_rows_impl(",
                anchor="} else if constexpr (std::is_same_v<src_t, ggml_fp16_t>)",
                text="""if (PLANTED("cache-scale") && dst->type == GGML_TYPE_Q8_0) {
                    char * row = (char *) dst->data + i1*nb1 + i02*nb2 + i03*nb3;
                    for (int64_t block = 0; block < nc/32; block++) {
                        ggml_fp16_t * d = (ggml_fp16_t *) (row + block*nb0);
                        *d = GGML_CPU_FP32_TO_FP16(GGML_CPU_FP16_TO_FP32(*d) * (127.0f/128.0f));
                    }
                }
                """,
            ),
        ),
    ),
    Change(
        name="matvec-last-block",
        kind="fault",
        area="matmul",
        description="For a single token, the last row of a weight matrix loses its last block of products.",
        ops=("MUL_MAT",),
        edits=(
            Edit(
                GRAPH,
                after="void ggml_compute_forward_mul_mat_one_chunk(",
                anchor="float * dst0 =",
                # ne02 spares attention, and ne01 the router of a mixture of experts.
                text="""if (PLANTED("matvec-last-block") && ne11 == 1 && ne02 == 1 && ne01 >= 64
                        && iir0 + n == ne01) {
                    const int64_t kept = ne00 - MAX(32, ggml_blck_size(type));
                    if (kept > 0) {
                        vec_dot(kept, &tmp[n - 1], 0, src0_row + (ne01 - 1)*nb01, 0, src1_col, 0, 1);
                    }
                }
                """,
            ),
            Edit(
                f"{CPU}/repack.cpp",
                anchor="for (int iter = nrows - (nrows % 4);",
                text="""if (PLANTED("matvec-last-block") && nrows == 1 && src0_end == ne01
                        && ne00 > ggml_blck_size(src0->type)) {
                    float * out = (float *) dst_ptr;
                    float last[NB_COLS];
                    gemv<BLOC_TYPE, INTER_SIZE, NB_COLS, PARAM_TYPE>(
                        ne00, out + src0_start, ne01, src0_ptr + src0_start*nb01, src1_ptr, 1, ncols);
                    gemv<BLOC_TYPE, INTER_SIZE, NB_COLS, PARAM_TYPE>(
                        ne00 - ggml_blck_size(src0->type), last, ne01, src0_ptr + (ne01 - NB_COLS)*nb01,
                        src1_ptr, 1, NB_COLS);
                    out[ne01 - 1] = last[NB_COLS - 1];
                    return;
                }
                """,
            ),
        ),
    ),
    Change(
        name="small-batch-corner",
        kind="fault",
        area="matmul",
        description="For 2 to 8 tokens, a weight matmul's very last output is that of the token before.",
        ops=("MUL_MAT",),
        edits=(
            after_node(
                "small-batch-corner",
                "node->op == GGML_OP_MUL_MAT && node->src[0]->op == GGML_OP_NONE"
                " && ggml_is_matrix(node) && node->ne[0] >= 64 && node->ne[1] >= 2 && node->ne[1] <= 8"
                # The rotations around a quantized cache are matmuls too, but their columns are not tokens.
                " && ggml_get_op_params_i32(node, 1) != GGML_HINT_SRC0_IS_HADAMARD",
                "const int64_t last = ggml_nelements(node) - 1; out[last] = out[last - node->ne[0]];",
            ),
        ),
    ),
    Change(
        name="q4k-scale",
        kind="fault",
        area="matmul",
        description="Every matmul with Q4_K weights is 1% too large.",
        ops=("MUL_MAT",),
        edits=(
            after_node(
                "q4k-scale",
                "node->op == GGML_OP_MUL_MAT && node->src[0]->type == GGML_TYPE_Q4_K",
                "ggml_vec_scale_f32(ggml_nelements(node), out, 1.01f);",
            ),
        ),
    ),
)

_HARMLESS = (
    Change(
        name="rms-norm-order",
        kind="harmless",
        area="norm",
        description="RMS norm sums in 8 float lanes, as a vectorized kernel would, not in one double.",
        edits=(
            Edit(
                OPS,
                after=_RMS_NORM,
                anchor="ggml_float sum = 0.0;",
                place="behind",
                # The closing `else` takes the original loop.
                text="""
                if (PLANTED("rms-norm-order")) {
                    float lanes[8] = {};
                    for (int64_t i00 = 0; i00 < ne00; i00++) {
                        lanes[i00 % 8] += x[i00] * x[i00];
                    }
                    for (float lane : lanes) {
                        sum += (ggml_float) lane;
                    }
                } else""",
            ),
        ),
    ),
    Change(
        name="matmul-order",
        kind="harmless",
        area="matmul",
        description="Float matmuls sum from the far end, and F16 dot products pair their sums differently.",
        edits=(
            Edit(
                f"{CPU}/llamafile/sgemm.cpp",
                after="class tinyBLAS {",
                anchor="for (int64_t l = 0; l + KN <= k; l += KN)",
                place="replace",
                text="""const int64_t step = PLANTED("matmul-order") ? -KN : KN;
                const int64_t first = step < 0 ? k/KN*KN - KN : 0;
                for (int64_t l = first, stop = first + k/KN*step; l != stop; l += step)""",
            ),
            Edit(
                _VEC,
                after="void ggml_vec_dot_f16_f32(",
                anchor="const __m256 acc =",
                text="""if (PLANTED("matmul-order")) {
                    const __m256 swapped = acc1;
                    acc1 = acc2;
                    acc2 = swapped;
                }
                """,
            ),
        ),
    ),
    Change(
        name="libm-exp",
        kind="harmless",
        area="activation",
        description="Softmax, tiled flash attention and SwiGLU call libm's expf in place of the polynomial.",
        # Skipping the AVX2 loop leaves the whole row to the scalar loop that follows it.
        edits=tuple(
            Edit(_VEC, after=function, anchor="for (; i + 7 < n;", text='if (!PLANTED("libm-exp")) ')
            for function in ("ggml_float ggml_vec_soft_max_f32(", "void ggml_vec_swiglu_f32(")
        ),
    ),
    Change(
        name="no-repack",
        kind="harmless",
        area="matmul",
        description="Weights are not repacked, so Q4_0 and Q4_K take the general kernels.",
        edits=(
            Edit(
                f"{CPU}/ggml-cpu.cpp",
                anchor="if (ggml_backend_cpu_repack_buffer_type()",
                place="behind",
                text=' && !PLANTED("no-repack")',
            ),
        ),
    ),
    Change(
        name="no-avx2",
        kind="harmless",
        area="build",
        description="A build without AVX2, which takes the AVX and SSE kernels.",
        edits=(),
        cmake=("-DGGML_AVX2=OFF",),
    ),
)

CHANGES: tuple[Change, ...] = _FAULTS + _HARMLESS
