"""Thread block clusters on sm_90: TMA multicast, and split-K through distributed shared memory.

`toolchain/ptx_extensions.py` has the made-up instructions that these are written with.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cuda.arch import VECTOR_BYTES, Arch
from tensorkiln.backends.cuda.printers.gluon_printer import WARPGROUP_THREADS
from tensorkiln.backends.cuda.printers.role_printer import RolePrinter
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter, type_of
from tensorkiln.backends.cuda.tile.wgmma import WORD_BYTES
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir.functions import Function
from tensorkiln.ir.sizes import Size

_BARRIER_BYTES = 16
_WORDS = VECTOR_BYTES // WORD_BYTES


def usable_sms(arch: Arch, ctas: int) -> int:
    """A cluster lies within one GPC, and cards differ in how their SMs are shared among those."""
    return arch.sms if ctas <= 2 else arch.sms * (10 if ctas <= 4 else 9) // 11


def start(printer: RolePrinter, ctas: int, mailbox_bytes: int = 0) -> None:
    """After the CTA's mbarriers are initialised, and before it forks."""
    printer.instruction(f"cluster_of {ctas}, {mailbox_bytes};")


def await_peers(printer: RolePrinter) -> None:
    """Once in a role, before it first touches another CTA's shared memory."""
    printer.instruction("barrier.cluster.wait.aligned;")


def synchronise(printer: TritonPrinter, ctas: int) -> None:
    """Once, in a kernel of one warpgroup at most. Each CTA then sees what the others have stored before."""
    printer.instruction(f"fence.acq_rel.cluster; cluster_of {ctas}, 0; barrier.cluster.wait.aligned;")


@contextlib.contextmanager
def in_turn(printer: RolePrinter, rank: Size, count: int, stride: int, position: Size) -> Iterator[None]:
    """TMA loads that `count` CTAs share, whose ranks are `stride` apart. For each position, one makes them for all."""
    if count == 1:
        yield
        return
    place = rank // stride % count
    mask, first = sum(1 << stride * own for own in range(count)), printer.size32(rank - place * stride)
    printer.multicast = printer.emit(f"{mask} << {first}", DType.INT32, first)
    with printer.if_negative((position + place) % count - 1):
        yield
    printer.multicast = None


@dataclass(frozen=True)
class ReduceScatter:
    """Each of `ctas` CTAs has partial sums of a whole tile, and ends with the total of one slice of its columns.

    A thread writes its registers as they are to the slice's owner, where the thread of the same number reads them. The
    owner's mailbox is an mbarrier, which counts the bytes that arrive, and then the slice from each CTA in turn.
    """

    ctas: int
    warpgroups: int
    tile_elements: int

    @property
    def shared_bytes(self) -> int:
        return _BARRIER_BYTES + self.ctas * self._slice_bytes

    @property
    def remote_bytes(self) -> int:
        return (self.ctas - 1) * self._slice_bytes

    @property
    def _slice_bytes(self) -> int:
        return self.tile_elements // self.ctas * WORD_BYTES

    def start(self, printer: RolePrinter) -> None:
        printer.instruction(
            "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
            "@first mbarrier.init.shared::cta.b64 [MAILBOX], 1; "
            f"@first mbarrier.arrive.expect_tx.shared::cta.b64 _, [MAILBOX], {self.remote_bytes}; }}"
        )
        start(printer, self.ctas, self.shared_bytes)

    def run(self, printer: RolePrinter, warpgroup: Size, slices: Sequence[Sequence[Operand]]) -> list[Operand]:
        """`slices` has this warpgroup's subtiles for each CTA. They are added in the CTAs' order, so runs agree."""
        like = slices[0][0]
        subtile_bytes = math.prod(like.shape) * WORD_BYTES
        places = [_BARRIER_BYTES + (warpgroup * len(slices[0]) + at) * subtile_bytes for at in range(len(slices[0]))]
        await_peers(printer)
        for owner, subtiles in enumerate(slices):
            for place, subtile in zip(places, subtiles, strict=True):
                self._send(printer, subtile, owner, place)
        printer.instruction(
            "{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [MAILBOX], 0; "
            "@!done bra again; }"
        )
        add = functools.partial(printer.apply, Function.ADD)
        starts = range(0, self.ctas * self._slice_bytes, self._slice_bytes)
        return [functools.reduce(add, [_received(printer, like, own + place) for own in starts]) for place in places]

    def _send(self, printer: RolePrinter, subtile: Operand, owner: int, place: Size) -> None:
        count = math.prod(subtile.shape) // WARPGROUP_THREADS
        lines = [
            f"/* send to {owner}, {self._slice_bytes} bytes apart */ .reg .b32 rank, far, barrier; .reg .pred own",
            f"mov.u32 rank, %cluster_ctarank; setp.eq.u32 own, rank, {owner}",
            f"mad.lo.u32 at, rank, {self._slice_bytes}, at; mapa.shared::cluster.u32 far, at, {owner}",
            f"mov.u32 barrier, MAILBOX; mapa.shared::cluster.u32 barrier, barrier, {owner}",
        ]
        remote = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        for offset, words in _vectors(count, first=count):
            lines += [
                f"@own st.shared.v4.b32 [at+{offset}], {words}",
                f"@!own {remote} [far+{offset}], {words}, [barrier]",
            ]
        _at_mailbox(printer, lines, subtile, place)


def _received(printer: RolePrinter, like: Operand, place: Size) -> Operand:
    vectors = _vectors(math.prod(like.shape) // WARPGROUP_THREADS, first=0)
    return _at_mailbox(printer, [f"ld.shared.v4.b32 {words}, [at+{offset}]" for offset, words in vectors], like, place)


def _vectors(count: int, first: int) -> list[tuple[int, str]]:
    """For that many of the assembly's operands: each vector's offset in bytes, and its registers."""
    return [
        (start * WORD_BYTES * WARPGROUP_THREADS, f"{{{', '.join(f'${first + start + at}' for at in range(_WORDS))}}}")
        for start in range(0, count, _WORDS)
    ]


def _at_mailbox(printer: RolePrinter, lines: Sequence[str], tile: Operand, place: Size) -> Operand:
    """Assembly on all of a thread's part of the tile at once, with `at` its first vector from that place on."""
    count, name = math.prod(tile.shape) // WARPGROUP_THREADS, printer.fresh_name()
    address = (
        f".reg .b32 at, thread; mov.u32 thread, %tid.x; and.b32 thread, thread, {WARPGROUP_THREADS - 1}; "
        f"mov.u32 at, MAILBOX; mad.lo.u32 at, thread, {VECTOR_BYTES}, at; add.u32 at, at, ${2 * count}"
    )
    text, constraints = f"{{ {'; '.join((address, *lines))}; }}", ",".join(["=r"] * count + ["r"] * 2 * count)
    arguments = f'"{text}", "{constraints}", [{tile}, {printer.size32(place)}], {type_of(tile.dtype)}, False, {count}'
    printer.write(f"{name} = tl.inline_asm_elementwise({arguments})")
    return Operand(name, tile.dtype, tile.shape, printer.level)
