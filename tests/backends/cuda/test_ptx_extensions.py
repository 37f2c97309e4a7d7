"""What the expansion of made-up instructions must leave alone, and what it must refuse."""

import pytest

from tensorkiln.backends.cuda.toolchain.ptx_extensions import check_parameters, expanded

INIT = "bar.sync 0;\nadd.s32 %r2, %r1, 8;\n@%p1 mbarrier.init.shared::cta.b64 [%r2], 1;\n"
LOAD = "@%p2 cp.async.bulk.tensor.2d.shared::cta.global [%r4], [%rd1, {%r5, %r6}], [%r7];\n"
WGMMA = "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {%r8,%r9}, %rd2, %rd3, %p3, 1, 1, 0, 0;\n"
KERNEL = f""".visible .entry kernel(
.param .align 64 .b8 kernel_param_0[128],
.param .u32 kernel_param_1,
.param .u64 kernel_param_2,
.param .u64 .ptr .global .align 1 kernel_param_3,
.param .u64 .ptr .global .align 1 kernel_param_4
)
.reqntid 256
.maxnreg 256
{{
mov.u32 %r1, %tid.x;
{{ .reg .pred first; mov.u32 %r2, %tid.x; setp.eq.u32 first, %r2, 0; }}
cluster_of 2, 0;
consumers 2, 168;
barrier.sync 1;
barrier.cluster.wait.aligned;
wgmma_shape 24, 3;
{WGMMA * 4}wgmma.commit_group.sync.aligned;
bar.sync 0, 128;
$L__BB0_1:
bar.warp.sync -1;
multicast %r3;
{LOAD}multicast %r3;
{LOAD}$L__BB0_2:
{LOAD}}}
"""


def test_warps_still_meet_before_the_first_mbarrier_takes_over_memory():
    ptx, _ = expanded("ld.shared.b32 %r3, [%r1+8];\n" + INIT * 3, 0)
    assert (ptx.count("bar.sync"), ptx.count("mbarrier.init")) == (1, 3)
    assert ptx.index("bar.sync") < ptx.index("mbarrier.init")


def test_a_request_that_is_apart_from_its_instruction_is_left_for_ptxas_to_refuse():
    arrival = "@%p1 mbarrier.arrive.shared::cta.b64 _, [%r1];"
    near, far = (
        expanded(f".entry kernel() {{ cluster_of 2, 0; in_every_cta;\n{between}{arrival}", 0)[0]
        for between in ("", "bra.uni $L__BB0_7;\n$L__BB0_3:\n")
    )
    assert "in_every_cta" not in near
    assert f"in_every_cta;\nbra.uni $L__BB0_7;\n$L__BB0_3:\n{arrival}" in far


@pytest.mark.parametrize(
    ("known", "unknown", "reason"),
    [
        ("%r1, %tid.x;", "%r1, %tid.x; // thread", "can't share code that has `%tid.x`"),
        ("mov.u32 %r1, %tid.x", "mov.b32 %r1, %tid.x", "can't share code that has `%tid.x`"),
        ("bar.sync 0, 128", "barrier.cta.sync.aligned 0, 128", "can't share code that has `barrier.cta"),
        ("bar.sync 0, 128", "bar.sync 2, 128", "can't share code that has `bar.sync 2"),
        (".reqntid 256", ".reqntid 256, 1, 1", "threads and registers in an unknown form"),
        ("f16 {%r8", "f16\t{%r8", "a wgmma in an unknown form"),
        (WGMMA * 4, "", "a wgmma in an unknown form"),
        (f"{LOAD}multicast %r3;", LOAD, "several TMA loads"),
        (".align 64", ".align 128", "has 5 parameters, not 18"),
        (".u32 kernel_param_1,", ".u32 kernel_param_1, .param .u8 padding,", "has 6 parameters, not 18"),
        (".u64 kernel_param_2,", ".u64 kernel_param_2, .param .u8 padding,", "has 19 parameters, not 18"),
    ],
    ids=lambda text: text[:24],
)
def test_ptx_that_would_stay_valid_but_be_wrong_is_refused(known, unknown, reason):
    def expand(ptx):
        check_parameters(expanded(ptx, 0)[0], ["tensordesc<fp16[64, 64]>"])

    expand(KERNEL)
    with pytest.raises(RuntimeError, match=reason):
        expand(KERNEL.replace(known, unknown, 1))


def test_a_cluster_whose_size_cannot_be_declared_is_refused():
    with pytest.raises(RuntimeError, match="entry in an unknown form"):
        expanded(".entry\tkernel()\n{\ncluster_of 2, 0;\n}", 0)
