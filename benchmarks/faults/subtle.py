"""Faults that are no larger than the rounding of their kernels, so that the logits hardly show them.

They are in ops with quantized inputs, which round most coarsely and so hide the most.
"""

from benchmarks.faults.planting import CPU, Change, Edit, after_node


def _of_weights(type_name: str) -> str:
    return (
        f"node->op == GGML_OP_MUL_MAT && node->src[0]->type == GGML_TYPE_{type_name}"
        " && node->src[0]->op == GGML_OP_NONE && ggml_is_contiguous(node)"
    )


EARLIER = (
    Change(
        name="truncating-quantizer",
        kind="fault",
        area="matmul",
        description="The Q8_0 quantizer of activations truncates 8 of its 32 lanes, where it should round.",
        ops=("MUL_MAT", "MUL_MAT_ID", "SET_ROWS"),  # a Q8_0 cache is written by the same quantizer
        edits=(
            Edit(
                f"{CPU}/arch/x86/quants.c",
                after="void quantize_row_q8_0(",
                anchor="v1 = _mm256_round_ps( v1, _MM_ROUND_NEAREST );",
                text='if (PLANTED("truncating-quantizer")) { '
                "v1 = _mm256_round_ps(v1, _MM_FROUND_TO_ZERO); }\n",
            ),
        ),
    ),
    Change(
        name="slight-gain",
        kind="fault",
        area="matmul",
        description="Products with Q6_K weights are 0.2% too large.",
        ops=("MUL_MAT",),
        edits=(
            after_node(
                "slight-gain", _of_weights("Q6_K"), "ggml_vec_scale_f32(ggml_nelements(node), out, 1.002f);"
            ),
        ),
    ),
    Change(
        name="one-weak-row",
        kind="fault",
        area="matmul",
        description="In a Q4_0 product of many tokens, the last token's row is 5% too small.",
        ops=("MUL_MAT",),
        edits=(
            after_node(
                "one-weak-row",
                f"{_of_weights('Q4_0')} && node->ne[1] > 8",
                "ggml_vec_scale_f32(node->ne[0], out + ggml_nelements(node) - node->ne[0], 0.95f);",
            ),
        ),
    ),
)

# These were written once the limits were fixed.
LATER = (
    Change(
        name="doubled-rounding",
        kind="fault",
        area="matmul",
        description="Q5_K products get 0.7% of added error, about the size of their own rounding.",
        ops=("MUL_MAT",),
        edits=(
            after_node(
                "doubled-rounding",
                _of_weights("Q5_K"),
                """for (int64_t i = 0; i < ggml_nelements(node); i++) {
                    out[i] *= ((uint32_t) i * 2654435761u >> 13) & 1 ? 1.007f : 0.993f;
                }""",
            ),
        ),
    ),
    Change(
        name="truncating-k-quantizer",
        kind="fault",
        area="matmul",
        description="The Q8_K quantizer of activations truncates every fourth value.",
        ops=("MUL_MAT", "MUL_MAT_ID"),
        edits=(
            Edit(
                "ggml/src/ggml-quants.c",
                after="void quantize_row_q8_K_ref(",
                anchor="y[i].qs[j] = MIN(127, v);",
                text='if (PLANTED("truncating-k-quantizer") && j % 4 == 3) { v = (int) (iscale*x[j]); }\n',
            ),
        ),
    ),
    Change(
        name="slight-attention-gain",
        kind="fault",
        area="attention",
        description="Flash attention to a quantized cache is 0.2% too large.",
        ops=("FLASH_ATTN_EXT",),
        edits=(
            after_node(
                "slight-attention-gain",
                "node->op == GGML_OP_FLASH_ATTN_EXT && ggml_is_quantized(node->src[1]->type)",
                "ggml_vec_scale_f32(ggml_nelements(node), out, 1.002f);",
            ),
        ),
    ),
    Change(
        name="one-wrong-weight-row",
        kind="fault",
        area="matmul",
        description="In a product of quantized experts, the last row of the weights gives 10% too much.",
        ops=("MUL_MAT_ID",),
        edits=(
            after_node(
                "one-wrong-weight-row",
                "node->op == GGML_OP_MUL_MAT_ID && ggml_is_quantized(node->src[0]->type)",
                "for (int64_t i = 1; i <= ggml_nrows(node); i++) { out[i*node->ne[0] - 1] *= 1.1f; }",
            ),
        ),
    ),
)
