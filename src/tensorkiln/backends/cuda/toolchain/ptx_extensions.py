"""What Hopper can do but not every supported Triton can say: clusters, and wgmma and TMA boxes of any size.

Generated source asks for these with made-up instructions in inline assembly, which are expanded here. ptxas refuses
any that is missed. A kernel's cluster size is in its cubin, so the runtime launches it like any other.

| Instruction | Does |
|---|---|
| `consumers COUNT, REGISTERS` | Has that many warpgroups run the first role's code. Threads start with REGISTERS. |
| `start_consumer NUMBER, REGISTERS` | Gives one of those warpgroups its number, and raises its registers |
| `cluster_of CTAS, BYTES` | Sets the cluster's size and, as the CTA's mbarriers are now ready, arrives at its barrier |
| `multicast MASK` | Makes the next TMA load write to the CTAs whose bits are set |
| `in_every_cta` | Makes the next mbarrier arrival in every CTA of the cluster |
| `in_every_warp` | Has four warps initialise an mbarrier each: the next one, and the three after it |
| `no_barrier` | Keeps the warps from meeting before the next mbarrier operation |
| `wgmma_shape N, STEPS` | Cuts the next group of wgmmas down to their first N columns and their first STEPS along k |
| `as_tf32` | Has the next TMA descriptor round its floats to TF32 |
| `box_side AXIS, N` | Shortens one side of the next TMA descriptor's box. Axes count from the innermost. |

`MAILBOX` is the address of those BYTES of shared memory, which lie after Triton's own.

A parameter that is a TMA descriptor becomes one for each of its words, without the sizes that Triton passes beside it.

Some expansions also rewrite Triton's own PTX, which stays valid if they miss it. Where the kernel would then be wrong,
they raise RuntimeError.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Collection

DESCRIPTOR_WORDS = 16
_PARAMETER = re.compile(r"\.param \.align 64 \.b8 (\w+)\[128\],((?:\s*\.param \.u32 \w+,)+(?:\s*\.param \.u64 \w+,)+)")
_CONSUMERS = re.compile(r"consumers (\d+), (\d+);")
_START = re.compile(r"start_consumer (\S+), (\d+);")
_REALLOCATION = re.compile(r"setmaxnreg\.(?!dec\S*\s+24;)[^;]*;")
"""All but the producers' giving up of their registers."""
_LAUNCH_BOUNDS = re.compile(r"\.reqntid \d+\s+\.maxnreg \d+")
_UNSHARED = re.compile(r"(?:%tid(?!\.x; [a-z])|\bbar(?:rier)?\.(?!warp\.|cluster\.|sync\s+(?:own_barrier,|1;)))[^;]*")
"""What takes the consumers for one warpgroup. Only our inline assembly may read %tid, and barrier 1 is the fork's."""
_CLUSTER = re.compile(r"cluster_of (\d+), (\d+);")
_ENTRY = re.compile(r"(\.entry [^{]*)\{")
_UNTIL = r"(?s:(?!\$L__BB).)*?"
"""Within a basic block, as the next instruction in the text of another need not be the next to run."""
_MULTICAST = re.compile(
    rf"multicast (\S+);({_UNTIL})((?:@%p\d+ )?cp\.async\.bulk\.tensor\.\dd)\.shared::\w+(\S+)([^;]*);"
)
_PART_MULTICAST = re.compile(rf"\.multicast::cluster{_UNTIL}cp\.async\.bulk\.tensor(?!\S*\.multicast)")
_ARRIVAL = re.compile(rf"in_every_cta;({_UNTIL})(@%p\d+ )?mbarrier\.arrive\.shared\S* _, \[([^]]*)\];")
_INIT = re.compile(rf"in_every_warp;({_UNTIL})@%p\d+ (mbarrier\.init\S*) \[([^]]*)\]([^;]*;)")
_MEETING = re.compile(rf"no_barrier;({_UNTIL}mbarrier\.)?")
_SHAPE = re.compile(rf"wgmma_shape (\d+), (\d+);({_UNTIL}wgmma\.commit_group)")
_WGMMA = re.compile(r"(wgmma\.mma_async\S*m64n)\d+(\S+) \{([^}]*)\}([^;]*;)")
_BOX_SIDE = re.compile(rf"box_side (\d), (\d+);({_UNTIL}tensormap\.replace\.tile\.box_dim[^]]*\], 0x\1,)[^;]*;")
_AS_TF32 = re.compile(rf"as_tf32;({_UNTIL}tensormap\.replace\.tile\.elemtype[^]]*\],)[^;]*;")
_DESCRIPTOR = re.compile(r"((?:@%p\d+ )?)fence\.proxy\.tensormap::generic\.acquire\.gpu (\[[^]]*\])[^;]*;")
_ADDRESSING = r"(?:\s|//.*\n|(?:add|mov)\.[^;]*;)*"
_BETWEEN_INITS = re.compile(
    rf"(mbarrier\.init[^;]*;{_ADDRESSING})bar\.sync\s[^;]*;(?={_ADDRESSING}@%p\d+ mbarrier\.init)"
)
"""Triton has the warps meet before each mbarrier is initialised, which takes microseconds for a deep pipeline.

Before the first they must, as some may still be reading what its memory held.
"""
_WARPGROUP_THREADS = 128
_FIRST_FREE_BARRIER = 8
_MAILBOX_ALIGNMENT = 16
_SCRATCH_POINTERS = 2


def expanded(ptx: str, shared_bytes: int) -> tuple[str, int]:
    """Real PTX, and the shared memory that it needs. Each TMA descriptor is also fetched into the SM's cache."""
    forking_threads = _WARPGROUP_THREADS * (
        int(found[1]) if (found := _CONSUMERS.search(ptx)) else 1
    )  # They set a CTA up. Others wait for their roles.
    ptx = _MEETING.sub(lambda found: re.sub(r"bar(rier)?\.sync[^;]*;", "", found[1] or ""), ptx)
    ptx = _with_spread_inits(_BETWEEN_INITS.sub(r"\1", ptx))
    ptx = _with_shared_role(_with_descriptors_in_words(ptx, forking_threads))
    ptx = _DESCRIPTOR.sub(r"\g<0> \1prefetch.tensormap \2;", ptx)
    ptx = _AS_TF32.sub(r"\1 11;", _BOX_SIDE.sub(r"\3 \2;", ptx))
    ptx = _SHAPE.sub(_cut_down, ptx)
    if not (cluster := _CLUSTER.search(ptx)):
        return ptx, shared_bytes
    ctas, mailbox = int(cluster[1]), shared_bytes + -shared_bytes % _MAILBOX_ALIGNMENT
    arrival = "barrier.cluster.arrive.relaxed.aligned;"
    parked = f"mov.u32 thread, %tid.x; setp.ge.u32 parked, thread, {forking_threads}; @parked {arrival}"
    start = f".reg .b16 ctas; {{ .reg .b32 thread; .reg .pred parked; {parked} }}"
    ptx = _replaced(_ENTRY, rf"\1.reqnctapercluster {ctas}\n{{\n{start}", ptx, "the kernel's entry")
    ptx = _CLUSTER.sub(f"fence.mbarrier_init.release.cluster; {arrival}", ptx)
    ptx = _MULTICAST.sub(r"cvt.u16.u32 ctas, \1;\2\3.shared::cluster\4.multicast::cluster\5, ctas;", ptx)
    if _PART_MULTICAST.search(ptx):
        raise RuntimeError("Triton made several TMA loads of one that is to be multicast")
    ptx = _ARRIVAL.sub(functools.partial(_in_every_cta, ctas), ptx)
    return ptx.replace("MAILBOX", f"global_smem+{mailbox}"), mailbox + int(cluster[2])


def check_parameters(ptx: str, signature: Collection[str]) -> None:
    """For expanded PTX, and the types in its source. A launch passes a descriptor's words, and two scratch pointers."""
    if descriptors := sum(kind.startswith("tensordesc") for kind in signature):
        found = re.findall(r"\.param\s[^,)]*", "".join(_ENTRY.findall(ptx)))
        wanted = len(signature) + descriptors * (DESCRIPTOR_WORDS - 1) + _SCRATCH_POINTERS
        if len(found) != wanted:
            raise RuntimeError(f"with its TMA descriptors in words it has {len(found)} parameters, not {wanted}")


def _replaced(pattern: re.Pattern[str], replacement: str, ptx: str, subject: str) -> str:
    """Its first match, which must exist."""
    ptx, count = pattern.subn(replacement, ptx, count=1)
    if not count:
        raise RuntimeError(f"Triton's PTX has {subject} in an unknown form")
    return ptx


def _with_shared_role(ptx: str) -> str:
    """Triton would compile a role anew for each warpgroup, which takes longer and overflows the instruction cache.

    So it is given one consumer. Each then takes itself for the first warpgroup, but has a named barrier of its own,
    and the producers take themselves for the second.
    """
    if not (found := _CONSUMERS.search(ptx)):
        return ptx
    count, registers, threads = int(found[1]), found[2], _WARPGROUP_THREADS
    start = (
        ".reg .b32 own_thread, own_warpgroup, own_barrier; .reg .pred is_producer; mov.u32 own_thread, %tid.x; "
        "shr.u32 own_warpgroup, own_thread, 7; shfl.sync.idx.b32 own_warpgroup, own_warpgroup, 0, 31, -1; "
        f"setp.ge.u32 is_producer, own_thread, {count * threads}; and.b32 own_thread, own_thread, {threads - 1}; "
        f"@is_producer or.b32 own_thread, own_thread, {threads}; "
        f"add.u32 own_barrier, own_warpgroup, {_FIRST_FREE_BARRIER};"
    )
    ptx = re.sub(r"(?m)^(\s*mov\.u32\s+%r\d+,) %tid\.x;$", r"\1 own_thread;", _CONSUMERS.sub("", ptx))
    ptx = re.sub(r"(bar(?:rier)?\.sync\s+)0,", r"\1own_barrier,", _REALLOCATION.sub("", ptx))
    ptx = _START.sub(r"setmaxnreg.inc.sync.aligned.u32 \2; mov.u32 \1, own_warpgroup;", ptx)
    if missed := _UNSHARED.search(ptx):
        raise RuntimeError(f"its consumers can't share code that has `{missed[0]}`")
    bounds = f".reqntid {(count + 1) * threads}\n.maxnreg {registers}"
    ptx = _replaced(_LAUNCH_BOUNDS, bounds, ptx, "the counts of threads and registers")
    return _ENTRY.sub(rf"\g<0>\n{start}", ptx, count=1)


def _with_descriptors_in_words(ptx: str, fetching_thread: int) -> str:
    if not (names := [name for name, _ in _PARAMETER.findall(ptx)]):
        return ptx
    others = "".join(f"\n\t.param .u64 \\1_{word}," for word in range(1, DESCRIPTOR_WORDS))
    ptx = _PARAMETER.sub(rf".param .align 64 .b8 \1[8],{others}", ptx)
    fetches = " ".join(
        f"mov.b64 map, {name}; cvta.param.u64 map, map; @first prefetch.tensormap [map];" for name in names
    )
    first = f"mov.u32 thread, %tid.x; setp.eq.u32 first, thread, {fetching_thread};"
    return _ENTRY.sub(
        rf"\g<0>\n{{ .reg .b32 thread; .reg .b64 map; .reg .pred first; {first} {fetches} }}", ptx, count=1
    )


def _with_spread_inits(ptx: str) -> str:
    """An SM initialises one mbarrier at a time for each warp, and a deep pipeline has dozens."""
    start = (
        ".reg .b32 own_place, own_mbarrier; .reg .pred is_first_lane; mov.u32 own_place, %tid.x; "
        "and.b32 own_mbarrier, own_place, 0x39F; setp.eq.u32 is_first_lane, own_mbarrier, 0; "
        "shr.u32 own_place, own_place, 5; shfl.sync.idx.b32 own_place, own_place, 0, 31, -1;"
    )
    ptx, count = _INIT.subn(r"\1mad.lo.u32 own_mbarrier, own_place, 8, \3; @is_first_lane \2 [own_mbarrier]\4", ptx)
    return _ENTRY.sub(rf"\g<0>\n{start}", ptx, count=1) if count else ptx


def _cut_down(group: re.Match[str]) -> str:
    """A thread has a register for every two columns, in their order."""
    columns, steps = int(group[1]), itertools.count(1)

    def narrowed(wgmma: re.Match[str]) -> str:
        name, depth, registers, rest = wgmma.groups()
        kept = ",".join(registers.split(",")[: columns // 2])
        return f"{name}{columns}{depth} {{{kept}}}{rest}" * (next(steps) <= int(group[2]))

    ptx, count = _WGMMA.subn(narrowed, group[3])
    if count != max(group[3].count("wgmma.mma"), 1):
        raise RuntimeError("Triton's PTX has a wgmma in an unknown form")
    return ptx


def _in_every_cta(ctas: int, arrival: re.Match[str]) -> str:
    between, guard, address = arrival.groups("")
    arrive = f"{guard}mbarrier.arrive.shared::cluster.b64 _, [peer];"
    each = (f"mapa.shared::cluster.u32 peer, {address}, {rank}; {arrive}" for rank in range(ctas))
    return f"{between}{{ .reg .b32 peer; {' '.join(each)} }}"
