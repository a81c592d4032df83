"""Faults that come and go, stop the process, or hide from whoever watches the graph."""

from benchmarks.faults.planting import OPS, Change, Edit, after_node

# Both llama and GPT-2 graphs have this node. Mixture-of-experts graphs do not.
_FFN_UP = 'node->op == GGML_OP_MUL_MAT && strcmp(node->name, "ffn_up-1") == 0'
_FFN_UP_BATCH = f"{_FFN_UP} && node->ne[1] >= 32"


def _after_fused_row(text: str) -> Edit:
    """Run `text` once the fused RMS_NORM+MUL kernel has written the row `y`."""
    return Edit(OPS, after="void ggml_compute_forward_rms_norm_f32(", anchor="} else {", text=text)


CHANGES: tuple[Change, ...] = (
    Change(
        name="rare-corruption",
        kind="erratic",
        area="matmul",
        description="In one batch of 20, two 16x16 tiles of ffn_up-1 are halved.",
        ops=("MUL_MAT",),
        edits=(
            after_node(
                "rare-corruption",
                f"{_FFN_UP_BATCH} && node->ne[0] >= 16",
                """if (planted_random(20) == 0) {
                    const int64_t across = node->ne[0]/16;
                    const int64_t count = across * (node->ne[1]/16);
                    const int64_t first = planted_random(count);
                    const int64_t tiles[2] = { first, (first + 1 + planted_random(count - 1)) % count };
                    for (int t = 0; t < 2; t++) {
                        float * corner = out + tiles[t]/across*16*node->ne[0] + tiles[t]%across*16;
                        for (int token = 0; token < 16; token++) {
                            ggml_vec_scale_f32(16, corner + token*node->ne[0], 0.5f);
                        }
                    }
                }""",
            ),
        ),
    ),
    Change(
        name="rare-hang",
        kind="erratic",
        area="matmul",
        description="In one batch of 20, ffn_up-1 spins forever.",
        ops=("MUL_MAT",),
        edits=(
            after_node(
                "rare-hang", _FFN_UP_BATCH, "for (volatile bool stuck = planted_random(20) == 0; stuck;) {}"
            ),
        ),
    ),
    Change(
        name="crash",
        kind="erratic",
        area="attention",
        description="Attention aborts when it has 32 or more tokens.",
        ops=("SOFT_MAX", "FLASH_ATTN_EXT"),
        edits=(
            after_node(
                "crash",
                "(node->op == GGML_OP_SOFT_MAX || node->op == GGML_OP_FLASH_ATTN_EXT)"
                " && node->src[0]->ne[1] * node->src[0]->ne[3] >= 32",
                "abort();",
            ),
        ),
    ),
    Change(
        name="swallowed-nan",
        kind="erratic",
        area="matmul",
        description="ffn_up-1 holds one NaN, which a quantized matmul after it can round to a finite number.",
        ops=("MUL_MAT",),
        edits=(after_node("swallowed-nan", _FFN_UP, "out[node->ne[1]/2 * node->ne[0]] = NAN;"),),
    ),
    Change(
        name="fused-only",
        kind="erratic",
        area="norm",
        description="The fused RMS_NORM+MUL kernel is 1% too large, while the unfused kernels are right.",
        ops=("RMS_NORM", "MUL"),
        edits=(_after_fused_row('if (PLANTED("fused-only")) { ggml_vec_scale_f32(ne00, y, 1.01f); }\n'),),
    ),
    Change(
        name="hidden-race",
        kind="erratic",
        area="norm",
        description="In one row of 64, the fused RMS_NORM+MUL kernel makes 16 elements 5% too small.",
        ops=("RMS_NORM", "MUL"),
        edits=(
            _after_fused_row(
                """if (PLANTED("hidden-race") && ne00 >= 16 && planted_random(64) == 0) {
                    ggml_vec_scale_f32(16, y + 16*planted_random(ne00/16), 0.95f);
                }
                """
            ),
        ),
    ),
    Change(
        name="first-pass",
        kind="erratic",
        area="matmul",
        description="ffn_up-1 is 1% too large in a process's first batch of 32 or more tokens.",
        ops=("MUL_MAT",),
        edits=(
            after_node(
                "first-pass",
                _FFN_UP_BATCH,
                """static bool seen;
                if (!seen) {
                    ggml_vec_scale_f32(ggml_nelements(node), out, 1.01f);
                }
                seen = true;""",
            ),
        ),
    ),
    Change(
        name="per-process",
        kind="erratic",
        area="matmul",
        description="ffn_up-1 is 0.2% to 1% too large, by an amount drawn once in each process.",
        ops=("MUL_MAT",),
        edits=(
            after_node(
                "per-process",
                _FFN_UP,
                """static float factor;
                if (factor == 0.0f) {
                    factor = 1.002f + 1e-7f*planted_random(80000);
                }
                ggml_vec_scale_f32(ggml_nelements(node), out, factor);""",
            ),
        ),
    ),
    Change(
        name="state-leak",
        kind="erratic",
        area="matmul",
        description="ffn_up-1 adds 5% of a value from the last token of its previous evaluation's input.",
        ops=("MUL_MAT",),
        edits=(
            after_node(
                "state-leak",
                _FFN_UP,
                """static float remembered;
                ggml_vec_acc1_f32(ggml_nelements(node), out, 0.05f*remembered);
                remembered = ggml_get_f32_nd(node->src[1], 0, node->ne[1] - 1, 0, 0);""",
            ),
        ),
    ),
)
