"""The blind sample: the fixes that qualify, in the order of drawing.py with the seed 20261230.

They were drawn when the suite was fixed. No case may be added or changed for one of them.
Of the fixes for a CPU alone, 12310 and 17884 are left out too: they changed no bit of 202 drawn models.
"""

from benchmarks.faults.planting import CPU, OPS, Bug, Edit

_REPACK = f"{CPU}/repack.cpp"
_SCANS = ("rwkv_wkv6", "gla", "rwkv_wkv7")

BUGS = (
    Bug(
        name="experts-work-size",
        pull_request=14292,
        description="A repacked matmul plans too little scratch space for fewer tokens than experts.",
        ops=("MUL_MAT_ID",),
        witness={
            "model": "generated://qwen3-moe?width=64&experts=512",
            "quantize": "Q4_0",
            "flash_attn": "off",
        }
        | {"ctx_size": 8, "batch_size": 8, "ubatch_size": 1, "threads": 1},
        edits=(
            Edit(
                _REPACK,
                anchor="ne02*(ne12 + 1);",
                place="replace",
                text='(PLANTED("experts-work-size") ? (ne02 + 1)*ne12 : ne02*(ne12 + 1));',
            ),
        ),
    ),
    Bug(
        name="scan-idle-threads",
        pull_request=21226,
        description="With more threads than heads, those that leave an RWKV scan early had heads to compute.",
        ops=("RWKV_WKV6", "GATED_LINEAR_ATTN", "RWKV_WKV7"),
        witness={"model": "generated://rwkv7?width=128", "threads": 3},
        edits=tuple(
            Edit(
                OPS,
                after=f"static void ggml_compute_forward_{scan}_f32(",
                anchor="const int h_start =",
                text='if (PLANTED("scan-idle-threads") && ith >= HEADS) return;\n    ',
            )
            for scan in _SCANS
        ),
    ),
    Bug(
        name="repacked-empty-chunk",
        pull_request=16956,
        description="With many threads, a repacked matmul has empty chunks, and a thread stops at its first.",
        ops=("MUL_MAT",),
        witness={"model": "generated://llama", "quantize": "Q4_0", "threads": 30, "ctx_size": 32},
        edits=(
            Edit(
                _REPACK,
                anchor="nchunk0                  = MIN(nchunk0, max_nchunk);",
                place="behind",
                text="""
                if (PLANTED("repacked-empty-chunk") && nth > 1) {
                    nchunk0 = MAX(nth, (nr0 + chunk_size0 - 1) / chunk_size0);
                }""",
            ),
            Edit(
                _REPACK,
                anchor="// full-plane range for src1",
                text="""if (PLANTED("repacked-empty-chunk")) {
                    src0_start = ith0 * nr0 / nchunk0;
                    src0_end = (ith0 + 1) * nr0 / nchunk0;
                }
                """,
            ),
            Edit(
                _REPACK,
                anchor="// Make sure current plane is the last one before exiting",
                text='if (PLANTED("repacked-empty-chunk") && src0_start >= src0_end) break;\n            ',
            ),
        ),
    ),
    Bug(
        name="gemm-tail-stride",
        pull_request=25390,
        description="Tiled attention steps through its weights by 1 in the columns that fill no vector.",
        ops=("FLASH_ATTN_EXT",),
        witness={"model": "generated://llama?head_size=100&heads=2", "flash_attn": "on", "ctx_size": 128},
        edits=(
            Edit(
                f"{CPU}/simd-gemm.h",
                anchor="_mm256_set1_ps(A[i * K + kk])",
                place="replace",
                text='_mm256_set1_ps(A[i * (PLANTED("gemm-tail-stride") ? 1 : K) + kk])',
            ),
        ),
    ),
)
