"""Ten public llama.cpp bugs that were known when the zoo was designed, planted again from their fixes."""

from benchmarks.faults.planting import CPU, CUDA, OPS, Bug, Edit

_X86 = f"{CPU}/arch/x86/quants.c"

BUGS = (
    Bug(
        name="norm-tail",
        pull_request=16558,
        description="Layer norm leaves the elements past the last full vector squared.",
        ops=("NORM",),
        edits=(
            Edit(
                OPS,
                after="void ggml_compute_forward_norm_f32(",
                anchor="const float scale = 1.0f/sqrtf(variance + eps);\n                    ggml_vec_scale",
                text="""for (int64_t at = ne00 & ~7; at < ne00 && PLANTED("norm-tail"); at++) {
                    yf[at] *= yf[at];
                }
                """,
            ),
        ),
    ),
    Bug(
        name="scan-groups",
        pull_request=15625,
        description="The Mamba-2 scan deals heads to the groups in turn, not in runs.",
        ops=("SSM_SCAN",),
        edits=(
            Edit(
                OPS,
                anchor="A[h]);\n                    const int g = h / (nh / ng);",
                place="replace",
                text='A[h]); const int g = PLANTED("scan-groups") ? h % ng : h / (nh / ng);',
            ),
        ),
    ),
    Bug(
        name="repacked-expert-activations",
        pull_request=12544,
        description="Repacked experts always get Q8_0 activations, also where they read Q8_K.",
        ops=("MUL_MAT_ID",),
        edits=(
            Edit(
                f"{CPU}/repack.cpp",
                after="void forward_mul_mat_id(",
                anchor="ggml_get_type_traits_cpu(PARAM_TYPE)",
                place="replace",
                text="""ggml_get_type_traits_cpu(
                    PLANTED("repacked-expert-activations") ? GGML_TYPE_Q8_0 : PARAM_TYPE)""",
            ),
        ),
    ),
    Bug(
        name="odd-block-count",
        pull_request=8549,
        description="The IQ4_NL dot product takes blocks in pairs, and so one too many of an odd count.",
        ops=("MUL_MAT", "MUL_MAT_ID"),
        edits=(
            Edit(
                _X86,
                after="void ggml_vec_dot_iq4_nl_q8_0(",
                anchor="__m256 accum2 = _mm256_setzero_ps();\n    for (; ib + 1 < nb; ib += 2) {",
                place="replace",
                text="""__m256 accum2 = _mm256_setzero_ps();
                for (; ib + !PLANTED("odd-block-count") < nb; ib += 2) {""",
            ),
        ),
    ),
    Bug(
        name="grid-index",
        pull_request=5834,
        description="The AVX2 IQ3_S dot product looks one grid entry up twice, and its neighbour never.",
        ops=("MUL_MAT", "MUL_MAT_ID"),
        edits=(
            Edit(
                _X86,
                after="void ggml_vec_dot_iq3_s_q8_K(",
                anchor="const __m256i q2_1 = _mm256_set_epi32(",
                text="""if (PLANTED("grid-index")) {
                    idx.index[2] = idx.index[1];
                }
                """,
            ),
        ),
    ),
    Bug(
        name="shift-base",
        pull_request=12373,
        description="A context shift rotates the keys of sliding layers with the global layers' base.",
        ops=("ROPE",),
        edits=(
            Edit(
                "src/llama-kv-cache.cpp",
                after="llama_kv_cache::build_rope_shift(",
                anchor="const llama_rope_params rp",
                place="replace",
                text="llama_rope_params rp",
            ),
            Edit(
                "src/llama-kv-cache.cpp",
                after="llama_kv_cache::build_rope_shift(",
                anchor="const auto rope_type = rp.type",
                text="""if (PLANTED("shift-base")) {
                    rp.freq_base = cparams.rope_freq_base;
                }
                """,
            ),
        ),
    ),
    Bug(
        name="unrotated-as-dense",
        pull_request=14580,
        description="RoPE copies the dimensions that it does not rotate as if its input had no gaps.",
        ops=("ROPE",),
        edits=(
            Edit(
                f"{CUDA}/rope.cu",
                after="void ggml_cuda_op_rope_impl(",
                anchor="    // compute\n",
                text="""const size_t row = ne00 * sizeof(float), rotated = n_dims * sizeof(float);
                const bool as_dense = PLANTED("unrotated-as-dense") && !inplace && !set_rows && !n_offs &&
                    rotated < row && src0->type == GGML_TYPE_F32;
                const std::shared_ptr<void> afterwards(nullptr, [&](void *) {
                    if (as_dense) {
                        CUDA_CHECK(cudaMemcpy2DAsync((char *) dst_d + rotated, row, src0_d + n_dims, row,
                            row - rotated, nr, cudaMemcpyDeviceToDevice, stream));
                    }
                });
                """,
            ),
        ),
    ),
    Bug(
        name="batched-gaps",
        pull_request=13155,
        description="A batched cuBLAS matmul converts its activations as if they had no gaps.",
        ops=("MUL_MAT",),
        edits=(
            Edit(
                f"{CUDA}/ggml-cuda.cu",
                after="void ggml_cuda_mul_mat_cublas_impl(",
                anchor="ggml_is_contiguously_allocated(src1)",
                text='(PLANTED("batched-gaps") && ne12 * ne13 > 1) || ',
            ),
        ),
    ),
    Bug(
        name="transposed-slice",
        pull_request=17332,
        description="The fast transposing copy is also taken for a slice whose planes are not adjacent.",
        ops=("CONT", "CPY"),
        edits=(
            Edit(
                f"{CUDA}/cpy.cu",
                anchor="nb02 == ne00 * ne01 * (int64_t)ggml_element_size(src0)",
                place="replace",
                text='(PLANTED("transposed-slice") || nb02 == ne00 * ne01 * nb01)',
            ),
        ),
    ),
    Bug(
        name="routing-bias",
        pull_request=18071,
        description="Fused routing chooses the experts without their selection bias.",
        ops=("TOPK_MOE",),
        edits=(
            Edit(
                f"{CUDA}/topk-moe.cu",
                anchor="if (bias) {",
                place="replace",
                text='if (bias && !PLANTED("routing-bias")) {',
            ),
        ),
    ),
)
