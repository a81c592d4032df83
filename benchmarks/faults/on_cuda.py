"""Changes to CUDA kernels that nearly every case runs: a harmless one, and a subtle fault."""

from benchmarks.faults.planting import CUDA, Change, Edit

_NORM, _ROPE = f"{CUDA}/norm.cu", f"{CUDA}/rope.cu"
# A kernel cannot read the environment, so the first launch copies the switch to the device.
_EXACT_ROOT = """
static __constant__ bool exact_root;
static void choose_root() {
    static const bool on = PLANTED("exact-root");
    static const bool copied = on && cudaMemcpyToSymbol(exact_root, &on, sizeof on) == cudaSuccess;
    GGML_ASSERT(copied == on);
}
#define rsqrtf(x) (exact_root ? __frcp_rn(__fsqrt_rn(x)) : rsqrtf(x))
"""

CHANGES = (
    Change(
        name="exact-root",
        kind="harmless",
        area="norm",
        description="The norms round their square root correctly, in place of the hardware's estimate.",
        edits=(
            Edit(_NORM, "#include <cstdint>", _EXACT_ROOT, "behind"),
            Edit(_NORM, "static_assert(!do_add ||", "choose_root();\n", after="void rms_norm_f32_dispatch("),
            Edit(_NORM, "cudaStream_t stream =", "choose_root();\n", after="void ggml_cuda_op_norm("),
        ),
    ),
    Change(
        name="rope-gain",
        kind="fault",
        area="rope",
        description="RoPE's output is 0.2% too large.",
        ops=("ROPE",),
        edits=(
            Edit(
                _ROPE,
                "memcpy(&attn_factor, (int32_t *) dst->op_params +  8, sizeof(float));",
                '\nif (PLANTED("rope-gain")) { attn_factor *= 1.002f; }',
                "behind",
            ),
        ),
    ),
)
