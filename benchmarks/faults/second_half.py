"""Ten more deterministic faults and five more harmless changes, held out from the choice of thresholds.

They were written without reading or running the gate. Each acts on x86-64 with AVX2, from one thread up.
"""

from benchmarks.faults.planting import CPU, GRAPH, OPS, Change, Edit

_TILED = f"{CPU}/tiled/tiled.cpp"
_NORM = "void ggml_compute_forward_norm_f32("
_RMS_NORM = "void ggml_compute_forward_rms_norm_f32("

_FAULTS = (
    Change(
        name="norm-sample-variance",
        kind="fault",
        area="norm",
        description="Layer norm divides the squared deviations by n - 1 in place of n.",
        ops=("NORM",),
        edits=(
            Edit(
                OPS,
                after=_NORM,
                anchor="variance = ggml_vec_cvar_f32(ne00, yf, xf, mean);",
                place="behind",
                text="""
                if (PLANTED("norm-sample-variance") && ne00 > 1) {
                    variance *= (float) ne00 / (ne00 - 1);
                }""",
            ),
        ),
    ),
    Change(
        name="rope-half-ratio",
        kind="fault",
        area="rope",
        description="RoPE keeps the ratio between its frequencies in half precision, so the error compounds.",
        ops=("ROPE",),
        edits=(
            Edit(
                OPS,
                after="void ggml_rope_cache_init(",
                anchor="float theta = theta_base;",
                text="""if (PLANTED("rope-half-ratio")) {
                    theta_scale = GGML_CPU_FP16_TO_FP32(GGML_CPU_FP32_TO_FP16(theta_scale));
                }
                """,
            ),
        ),
    ),
    Change(
        name="softmax-sum-tail",
        kind="fault",
        area="softmax",
        description="Softmax leaves the last 8 columns of a long row out of its denominator.",
        ops=("SOFT_MAX",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_soft_max_f32(",
                anchor="assert(sum > 0.0);",
                text="""if (PLANTED("softmax-sum-tail") && ne00 >= 64) {
                    ggml_float tail = 0.0;
                    for (int64_t i = ne00 - 8; i < ne00; i++) {
                        tail += (ggml_float) dp[i];
                    }
                    // A row that lies wholly in the tail is spared, or a NaN would give the fault away.
                    sum -= tail < 0.999*sum ? tail : 0.0;
                }
                """,
            ),
        ),
    ),
    Change(
        name="gelu-coefficient",
        kind="fault",
        area="activation",
        description="GELU's table is built with two digits swapped: 0.047415 in place of 0.044715.",
        ops=("GELU", "GEGLU"),
        edits=(
            Edit(
                GRAPH,
                anchor="ggml_table_gelu_f16[i] = GGML_CPU_FP32_TO_FP16(ggml_gelu_f32(f));",
                place="behind",
                text="""
                if (PLANTED("gelu-coefficient")) {
                    const float inner = SQRT_2_OVER_PI*f*(1.0f + 0.047415f*f*f);
                    ggml_table_gelu_f16[i] = GGML_CPU_FP32_TO_FP16(0.5f*f*(1.0f + tanhf(inner)));
                }""",
            ),
        ),
    ),
    Change(
        name="flash-block-seam",
        kind="fault",
        area="flash attention",
        description="Untiled flash attention misses the last key of every 256, as a blocked loop might.",
        ops=("FLASH_ATTN_EXT",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_flash_attn_ext_f16_one_chunk(",
                anchor="if (mv == -INFINITY",
                place="behind",
                text=' || (PLANTED("flash-block-seam") && ic % 256 == 255)',
            ),
        ),
    ),
    Change(
        name="cache-through-bf16",
        kind="fault",
        area="cache",
        description="Writes to an F16 cache pass through bfloat16, which costs three bits of each value.",
        ops=("SET_ROWS",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_set_rows_impl(",
                anchor="if constexpr (std::is_same_v<src_t, float>) {",
                place="behind",
                text="""
                if (PLANTED("cache-through-bf16") && dst->type == GGML_TYPE_F16) {
                    const float * in = (const float *) ((char *) src0->data + i*nb01 + i02*nb02 + i03*nb03);
                    ggml_fp16_t * row = (ggml_fp16_t *) ((char *) dst->data + i1*nb1 + i02*nb2 + i03*nb3);
                    for (int64_t j = 0; j < nc; j++) {
                        row[j] = GGML_CPU_FP32_TO_FP16(GGML_BF16_TO_FP32(GGML_FP32_TO_BF16(in[j])));
                    }
                    continue;
                }""",
            ),
        ),
    ),
    Change(
        name="gemm-edge-tile",
        kind="fault",
        area="matmul",
        description="From 32 tokens, the narrow tiles at a float matmul's edge lose their last 8 products.",
        ops=("MUL_MAT",),
        edits=(
            Edit(
                f"{CPU}/llamafile/sgemm.cpp",
                after="class tinyBLAS {",
                anchor="gemm_bloc<RM, RN-1>(ii + bi, jj);",
                place="behind",
                # The bound on k spares the attention scores, where 8 products are an eighth of the sum.
                text="""
                if (PLANTED("gemm-edge-tile") && n >= 32 && k >= 256) {
                    for (int64_t col = jj; col < jj + RN - 1; col++) {
                        for (int64_t row = ii + bi; row < ii + bi + RM; row++) {
                            const V a = load<V>(A + lda*row + k - KN);
                            const V b = load<V>(B + ldb*col + k - KN);
                            C[ldc*col + row] -= hsum(madd(a, b, D{}));
                        }
                    }
                }""",
            ),
        ),
    ),
    Change(
        name="q8-dot-last-lane",
        kind="fault",
        area="matmul",
        description="For a single token, Q8_0 dot products of long rows lose their very last product.",
        ops=("MUL_MAT",),
        edits=(
            Edit(
                f"{CPU}/arch/x86/quants.c",
                after="void ggml_vec_dot_q8_0_q8_0(",
                anchor="const __m256 q = mul_sum_i8_pairs_float(qx, qy);",
                # The bound on n spares attention over a q8_0 cache.
                text="""if (PLANTED("q8-dot-last-lane") && n >= 256 && ib == nb - 1) {
                    qy = _mm256_insert_epi8(qy, 0, 31);
                }
                """,
            ),
        ),
    ),
    Change(
        name="expert-odd-token",
        kind="fault",
        area="mixture of experts",
        description="A repacked expert with 3, 5, 7... tokens reads the last one's input from slot 0.",
        ops=("MUL_MAT_ID",),
        edits=(
            Edit(
                f"{CPU}/repack.cpp",
                anchor="const int64_t i11 = id % ne11",
                place="behind",
                # Only the down projection has an input for each slot, so only it goes wrong.
                text=' * !(PLANTED("expert-odd-token") && nr1 > 1 && nr1 % 2 == 1 && ir1 == nr1 - 1)',
            ),
        ),
    ),
    Change(
        name="q5k-high-bit",
        kind="fault",
        area="matmul",
        description="The tiled matmul unpacks the last of each 256 Q5_K weights without its fifth bit.",
        ops=("MUL_MAT",),
        edits=(
            Edit(
                _TILED,
                after="void tiled_unpack_src0(const block_q5_K * rows",
                anchor="tiled_unpk_or<7, 4, 1>(q + 224, x.qh);",
                place="behind",
                text='\nif (PLANTED("q5k-high-bit")) { q[255] &= 0x0f; }',
            ),
        ),
    ),
)

_HARMLESS = (
    Change(
        name="norm-division",
        kind="harmless",
        area="norm",
        description="RMS norm and layer norm divide by the root in place of multiplying by its reciprocal.",
        # Each closing `else` takes the original statement.
        edits=(
            Edit(
                OPS,
                after=_RMS_NORM,
                anchor="y[i00] = x[i00] * scale * w[i00];",
                text='if (PLANTED("norm-division")) { y[i00] = x[i00] / sqrtf(mean + eps) * w[i00]; } else ',
            ),
            Edit(
                OPS,
                after=_RMS_NORM,
                anchor="ggml_vec_scale_f32(ne00, y, scale);",
                text="""if (PLANTED("norm-division")) {
                    for (int64_t i00 = 0; i00 < ne00; i00++) {
                        y[i00] /= sqrtf(mean + eps);
                    }
                } else """,
            ),
            Edit(
                OPS,
                after=_NORM,
                anchor="ggml_vec_scale_f32(ne00, yf, scale);",
                text="""if (PLANTED("norm-division")) {
                    for (int64_t i00 = 0; i00 < ne00; i00++) {
                        yf[i00] /= sqrtf(variance + eps);
                    }
                } else """,
            ),
        ),
    ),
    Change(
        name="rope-direct-angle",
        kind="harmless",
        area="rope",
        description="RoPE takes each angle from a power in double precision, not from a running product.",
        edits=(
            Edit(
                OPS,
                after="void ggml_rope_cache_init(",
                anchor="theta *= theta_scale;",
                text="""if (PLANTED("rope-direct-angle")) {
                    theta = (float) ((double) theta_base * pow((double) theta_scale, (double) (i0/2 + 1)));
                } else """,
            ),
        ),
    ),
    Change(
        name="gelu-no-table",
        kind="harmless",
        area="activation",
        description="GELU evaluates its formula in single precision in place of the half-precision table.",
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_gelu_f32(",
                anchor="ggml_vec_gelu_f32(nc,",
                text="""if (PLANTED("gelu-no-table")) {
                    const float * x = (const float *) ((char *) src0->data + i3*nb03 + i2*nb02 + i1*nb01);
                    float * y = (float *) ((char *) dst->data + i3*nb3 + i2*nb2 + i1*nb1);
                    for (int i = 0; i < nc; i++) {
                        y[i] = ggml_gelu_f32(x[i]);
                    }
                } else """,
            ),
        ),
    ),
    Change(
        name="flash-tile-order",
        kind="harmless",
        area="flash attention",
        description="Tiled flash attention visits the tiles of keys from the last to the first.",
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_flash_attn_ext_tiled(",
                anchor="for (int64_t ic = 0; ic < n_kv_cols; ic += KV_TILE_SZ) {",
                place="replace",
                text="""for (int64_t walked = 0; walked < n_kv_cols; walked += KV_TILE_SZ) {
                    const int64_t last_tile = (n_kv_cols - 1)/KV_TILE_SZ*KV_TILE_SZ;
                    const int64_t ic = PLANTED("flash-tile-order") ? last_tile - walked : walked;""",
            ),
        ),
    ),
    Change(
        name="no-tiled-matmul",
        kind="harmless",
        area="matmul",
        description="Large batches of Q5_K and Q6_K take the dot-product kernels, not the tiled matmul.",
        edits=(
            Edit(
                _TILED,
                after="bool ggml_compute_forward_mul_mat_tiled(",
                anchor="if (params->use_ref",
                place="behind",
                text=' || PLANTED("no-tiled-matmul")',
            ),
        ),
    ),
)

CHANGES: tuple[Change, ...] = _FAULTS + _HARMLESS
