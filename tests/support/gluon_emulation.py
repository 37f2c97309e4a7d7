"""Gluon for Triton's interpreter: warp-specialised partitions, mbarriers, TMA, cp.async, wgmma and clusters.

Layouts are ignored. A partition runs until it blocks or signals, and then the last one goes first, so TMA loads land as
early as the barriers allow. cp.async copies land as late as they may. A wgmma fails if its operands change before it is
waited for.
"""

import contextlib
import math
import re
import threading
import types

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_POISON = 0x7F
_GRAIN_BYTES = 16
_LONGEST_BOX_SIDE = 256
_SWIZZLE_ROWS = 8
_STEP_BITS = 256


def _tile(data, dtype):
    handle = interpreter.TensorHandle(np.ascontiguousarray(data), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(data.shape)))


def _number(value):
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else int(value)


class _Shared:
    """Shared memory, which starts as poison."""

    def __init__(self, dtype, shape, memory=None, order=None, number=None):
        """`number` counts a CTA's allocations."""
        self.dtype, self.shape, self._order, self.number = dtype, shape, order or range(len(shape)), number
        size = math.prod(shape)
        if memory is None:
            stored = np.dtype(interpreter._get_np_dtype(dtype))
            memory = np.full(size * stored.itemsize, _POISON, np.uint8).view(stored)
        self._memory = memory

    @property
    def array(self):
        return self._memory[: math.prod(self.shape)].reshape(self.shape).transpose(self._order)

    def index(self, place):
        assert 0 <= _number(place) < self.shape[0], "illegal address"
        return self._view(self.shape[1:], _number(place) * math.prod(self.shape[1:]))

    def reinterpret(self, shape, _):
        return self._view(shape)

    def slice(self, start, rows):
        return self._view([rows, *self.shape[1:]], start * math.prod(self.shape[1:]))

    def _view(self, shape, start=0):
        return _Shared(self.dtype, shape, self._memory[start:], number=self.number)

    def within(self, allocation):
        """The same view of another CTA's allocation."""
        return allocation._view(self.shape, len(allocation._memory) - len(self._memory))

    def first_columns(self, count):
        """Of a transposed tile, whose others may lie beyond the allocation."""
        is_cut = count and self._order[0] == 1
        return _Shared(self.dtype, [count, *self.shape[1:]], self._memory, self._order) if is_cut else self

    def load(self, _):
        return _tile(self.array.copy(), self.dtype)

    def store(self, tile):
        self.array[...] = tile.handle.data

    def permute(self, order):
        return _Shared(self.dtype, self.shape, self._memory, order)


class _Barrier:
    def __init__(self, number, place):
        self.arrivals = self.waiting = self.bytes = self.phase = 0
        self.number, self._place = number, place

    def within(self, allocation):
        return allocation[self._place]

    def with_next_three(self, allocation):
        return [allocation[self._place + warp] for warp in range(4)]

    def signal(self, arrivals, size_bytes):
        self.waiting, self.bytes = self.waiting - arrivals, self.bytes + size_bytes
        assert self.waiting >= 0, "too many arrivals"
        if self.waiting == self.bytes == 0:
            self.waiting, self.phase = self.arrivals, self.phase + 1


class _Barriers(list):
    def index(self, place):
        return self[_number(place)]


class _InFlight(threading.local):
    """What a partition has in flight. Its copies are in commit groups, of which the last is still open."""

    def __init__(self):
        self.wgmmas, self.copies = [], [[]]
        self.reached, self.has_awaited_peers = (), False
        self.shape, self.box_sides, self.rounds = None, {}, False


class _Cta:
    def __init__(self, block):
        self.block, self.allocations, self.calls, self.running = block, [], [], 0
        self.mailbox, self.awaited_bytes, self.has_arrived = {}, 0, False
        self.consumers, self.started = 1, 0


class _ArrivalError(Exception):
    pass


class Partitions:
    """The threads of a cluster's CTAs, of which one runs at a time."""

    def __init__(self, select_block):
        self._own, self._select_block = _InFlight(), select_block
        self.cluster = []

    @property
    def cta(self):
        return self._own.cta

    def launch(self, blocks, kernel):
        self.cluster = list(map(_Cta, blocks))
        for cta in self.cluster:
            self._start(cta, kernel)
        for cta in [own for own in self.cluster if own.has_arrived]:
            self._start(cta, kernel)
        if calls := [(cta, *call) for cta in self.cluster for call in cta.calls]:
            self._run(calls)

    def _start(self, cta, kernel):
        """A CTA with no roles stops at its cluster's barrier. It is then run again, and passes."""
        self._own.cta = cta
        self._select_block(cta.block)
        with contextlib.suppress(_ArrivalError):
            kernel()

    def fork(self, calls, *_):
        self.cta.calls = calls[:1] * self.cta.consumers + calls[1:]
        self.cta.running = len(self.cta.calls)

    def in_reach(self, *shared):
        """Those of its own CTA, or after `multicast` or `in_every_cta` their twins in the cluster."""
        ctas, self._own.reached = list(map(self._peer, self._own.reached)) or [self.cta], ()
        return [[own.within(cta.allocations[own.number]) for own in shared] for cta in ctas]

    def _peer(self, rank):
        assert self._own.has_awaited_peers, "the other CTA may not have started"
        assert self.cluster[rank].running, "the other CTA has ended"
        return self.cluster[rank]

    def assembly(self, text, operands):
        """For the instructions of `tile/cluster.py` and `ptx_extensions.py`. Gives NotImplemented for any other."""
        if text.startswith(("multicast", "in_every_cta")):
            mask = _number(operands[0]) if operands else -1
            self._own.reached = [rank for rank in range(len(self.cluster)) if mask >> rank & 1]
        elif text.startswith("fence.acq_rel.cluster"):
            if not self.cta.has_arrived:
                self.cta.has_arrived = True
                raise _ArrivalError
        elif found := re.match(r"consumers (\d+)", text):
            self.cta.consumers = int(found[1])
        elif text.startswith("start_consumer"):
            self.cta.started += 1
            return tl.full((), self.cta.consumers - self.cta.started, tl.int32)
        elif "barrier.cluster.wait" in text:
            self._own.has_awaited_peers = True
        elif found := re.match(r"wgmma_shape (\d+), (\d+)", text):
            self._own.shape = int(found[1]), int(found[2])
        elif text.startswith(("box_side", "as_tf32")):
            self._own.box_sides = {int(axis): int(side) for axis, side in re.findall(r"box_side (\d), (\d+)", text)}
            self._own.rounds = "as_tf32" in text
        elif found := re.search(r"expect_tx.*MAILBOX], (\d+)", text):
            self.cta.awaited_bytes = int(found[1])
        elif found := re.search(r"send to (\d+), (\d+) bytes apart", text):
            owner, (tile, place) = self._peer(int(found[1])), operands
            owner.mailbox[self.cluster.index(self.cta) * int(found[2]) + _number(place)] = tile
            owner.awaited_bytes -= tile.handle.data.nbytes * (owner is not self.cta)
        elif "%clock" in text:
            return tl.full((), 0, tl.int32)
        elif found := re.search(r"setp.gtu.or.f32 any, \$4, ([\d.]+)", text):
            self._own.vote = not (operands[0].handle.data <= float(found[1])).all()
        elif "any; }" in text:
            return tl.full((), int(self._own.vote), tl.int32)
        elif "try_wait" in text:
            self.pause(lambda cta=self.cta: cta.awaited_bytes == 0)
        elif "MAILBOX" in text:
            return self.cta.mailbox.pop(_number(operands[1]))
        elif not text.startswith(("cluster_of", "in_every_warp", "no_barrier", "exit")):
            return NotImplemented
        return None

    def wgmma_shape(self):
        """The columns and steps that the next is cut down to, if it is."""
        shape, self._own.shape = self._own.shape, None
        return shape or (None, None)

    def descriptor(self, start, extents, strides, box, _):
        sides, rounds, self._own.box_sides, self._own.rounds = self._own.box_sides, self._own.rounds, {}, False
        box = [sides.get(at, own) for at, own in enumerate(box[::-1])][::-1]
        return _TmaDescriptor(start, extents, strides, box, rounds)

    def _run(self, calls):
        self._turns = [threading.Semaphore(0) for _ in calls]
        self._is_ready = dict.fromkeys(range(len(calls)), lambda: True)
        self._errors = []
        threads = [
            threading.Thread(target=self._run_partition, args=(number, *call)) for number, call in enumerate(calls)
        ]
        for thread in threads:
            thread.start()
        self._pass_on()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    @property
    def wgmmas(self):
        """This partition's that are in flight."""
        return self._own.wgmmas

    @property
    def copies(self):
        return self._own.copies

    def pause(self, until=lambda: True):
        self._is_ready[self._own.number] = until
        self._pass_on()
        self._take_turn()

    def _run_partition(self, number, cta, function, arguments):
        self._own.number, self._own.cta = number, cta
        try:
            self._take_turn()
            with np.errstate(all="ignore"):
                function(*arguments)
        except Exception as error:
            self._errors.append(error)
        cta.running -= 1
        del self._is_ready[number]
        self._pass_on()

    def _take_turn(self):
        self._turns[self._own.number].acquire()
        self._select_block(self.cta.block)
        assert not self._errors, "another partition has failed"

    def _pass_on(self):
        ready = [number for number, is_ready in self._is_ready.items() if is_ready()]
        if self._is_ready:
            if not ready:
                self._errors.append(AssertionError("deadlock"))
            self._turns[max(ready or self._is_ready)].release()


class _TmaDescriptor:
    def __init__(self, start, extents, strides, box, rounds):
        self.start, self.box, self.rounds = start, box, rounds
        self.extents, self.strides = list(map(_number, extents)), list(map(_number, strides))
        self.itemsize = start.dtype.element_ty.primitive_bitwidth // 8
        assert not any(stride * self.itemsize % _GRAIN_BYTES for stride in self.strides[:-1]), "misaligned stride"
        assert _number(start) % _GRAIN_BYTES == 0, "misaligned descriptor"
        assert min(self.extents) > 0
        assert max(box) <= _LONGEST_BOX_SIDE

    def read(self, corner):
        places = np.ix_(*(_number(first) + np.arange(side) for first, side in zip(corner, self.box, strict=True)))
        offsets, inside = np.zeros(self.box, np.int64), np.ones(self.box, bool)
        for place, extent, stride in zip(places, self.extents, self.strides, strict=True):
            offsets, inside = offsets + place * stride, inside & (place >= 0) & (place < extent)
        addresses, spare = (
            _number(self.start) + offsets * self.itemsize,
            2 ** (inside.size - 1).bit_length() - inside.size,
        )
        pointers = _tile(np.pad(addresses.ravel(), (0, spare)).astype(np.uint64), self.start.dtype)
        loaded = tl.load(pointers, _tile(np.pad(inside.ravel(), (0, spare)), tl.int1), other=0.0)
        data = loaded.handle.data[: inside.size].reshape(self.box)
        return np.where(np.isfinite(data), _truncated(data, 0x1000), data) if self.rounds else data


def _truncated(floats, added=0):
    """To TF32."""
    return (floats.view(np.uint32) + np.uint32(added) & 0xFFFFE000).view(np.float32)


def passed_descriptor(start, words, row_length, swizzle_bytes):
    """From the words after its address. Rows that are longer than the swizzle are copied in several strips."""
    fields, itemsize = np.array(words, np.int64).view(np.uint32).tolist(), start.dtype.element_ty.itemsize
    rank, kind, swizzle = (fields[0] >> 4 & 7) + 1, fields[0] >> 7 & 15, fields[0] >> 13 & 3
    strip, *sides = (side + 1 for side in np.array(words, np.int64).tobytes()[47:52])
    rounds = bool(fields[0] >> 16)
    assert (kind, itemsize) == (7, 4) if rounds else 1 << kind == itemsize
    assert strip * itemsize == 16 << swizzle == swizzle_bytes
    assert not any(fields[13:])
    strides = [1, *(own * _GRAIN_BYTES // itemsize for own in fields[1:rank])]
    extents = [own + 1 for own in fields[6 : 6 + rank]]
    return _TmaDescriptor(start, extents[::-1], strides[::-1], [row_length, *sides][:rank][::-1], rounds)


def gluon_names(partitions, as_float):
    """`as_float` gives the numbers that a handle holds."""

    def allocate(dtype, shape, _=None):
        number = len(allocations := partitions.cta.allocations)
        if dtype == tl.int64:
            allocations.append(_Barriers(_Barrier(number, place) for place in range(shape[0])))
        else:
            allocations.append(_Shared(dtype, shape, number=number))
        return allocations[-1]

    def init(barrier, arrivals):
        """As after `in_every_warp`."""
        for own in barrier.with_next_three(partitions.cta.allocations[barrier.number]):
            own.arrivals = own.waiting = arrivals

    def arrive(barrier, pred=True):
        reached = partitions.in_reach(barrier)
        if _number(pred):
            for (own,) in reached:
                own.signal(1, 0)
            partitions.pause()

    def tma_load(descriptor, corner, *shared):
        for barrier, declared in partitions.in_reach(*shared):
            target = declared.reinterpret(descriptor.box, None)
            target.array[...] = descriptor.read(corner)
            barrier.signal(0, -target.array.nbytes)

    def wgmma(left, right, accumulator, use_acc=True, is_async=False):
        columns, steps = partitions.wgmma_shape()
        right, depth = right.first_columns(columns), steps and steps * _STEP_BITS // right.dtype.primitive_bitwidth
        shared = [(operand, operand.array.copy()) for operand in (left, right) if isinstance(operand, _Shared)]
        handles = [
            interpreter.TensorHandle(operand.array, operand.dtype) if isinstance(operand, _Shared) else operand.handle
            for operand in (left, right)
        ]
        numbers = (_truncated(own.data) if own.dtype == tl.float32 else as_float(own) for own in handles)
        first, second = (own.astype(np.float64) for own in numbers)
        partitions.wgmmas.append(shared)
        assert is_async
        before = accumulator.handle.data
        first, second = first[:, :depth], second[:depth, :columns]
        second = np.pad(second, ((0, 0), (0, before.shape[1] - second.shape[1])))
        return _tile((first @ second + (before if use_acc else 0)).astype(before.dtype), accumulator.dtype)

    def wgmma_wait(in_flight, accumulators):
        while len(partitions.wgmmas) > in_flight:
            for operand, before in partitions.wgmmas.pop(0):
                assert operand.array.tobytes() == before.tobytes(), "an operand was overwritten"
        return accumulators if len(accumulators) > 1 else accumulators[0]

    def start_copy(target, pointers, mask):
        loaded = tl.load(pointers) if mask is None else tl.load(pointers, mask, other=0.0)
        partitions.copies[-1].append((target, loaded))
        target.array.view(np.uint8)[...] = _POISON

    def finish_copies(in_flight):
        while len(partitions.copies) - 1 > in_flight:
            for target, loaded in partitions.copies.pop(0):
                target.store(loaded)

    def total(tile, axis=None):
        if axis is None:
            return tl.tensor(interpreter.TensorHandle(tile.handle.data.sum(1, np.int32), tl.int32), tl.int32)
        return _tile(tile.handle.data.sum(axis), tile.dtype)

    def mma_sync(left, right, accumulator, precision):
        return tl.dot(left, right, accumulator, input_precision=precision)

    def ignored(*_):
        return None

    layouts = ("NVMMASharedLayout", "NVMMADistributedLayout", "DistributedLinearLayout", "SliceLayout")
    layouts += ("DotOperandLayout", "BlockedLayout", "SwizzledSharedLayout")
    gl = types.SimpleNamespace(
        **dict.fromkeys(layouts, ignored),
        constexpr=None,
        static_range=range,
        barrier=ignored,
        join=lambda *tiles: _tile(np.stack([tile.handle.data for tile in tiles], -1), tiles[0].dtype),
        sum=total,
        allocate_shared_memory=allocate,
        warp_specialize=partitions.fork,
        full=lambda shape, value, dtype, _=None: tl.full(shape, value, dtype),
        arange=lambda start, stop, _: tl.arange(start, stop),
        broadcast=lambda tile, like: (tl.broadcast_to(tile, like.shape), like),
        convert_layout=lambda tile, *_: tile,
        reshape=lambda tile, shape: _tile(tile.handle.data.reshape(shape), tile.dtype),
        permute=lambda tile, order: _tile(tile.handle.data.transpose(order), tile.dtype),
        split=lambda tile: tuple(_tile(tile.handle.data[..., half], tile.dtype) for half in range(2)),
    )
    mbarrier = types.SimpleNamespace(
        MBarrierLayout=ignored,
        init=init,
        arrive=arrive,
        expect=lambda barrier, size_bytes: barrier.signal(1, size_bytes),
        wait=lambda barrier, parity: partitions.pause(lambda: barrier.phase % 2 != _number(parity)),
    )
    hopper = types.SimpleNamespace(
        warpgroup_mma=wgmma,
        warpgroup_mma_wait=wgmma_wait,
        warpgroup_mma_init=lambda accumulator: accumulator,
        fence_async_shared=ignored,
    )
    tma = types.SimpleNamespace(make_tensor_descriptor=partitions.descriptor, async_load=tma_load)
    async_copy = types.SimpleNamespace(
        async_load=start_copy, commit_group=lambda: partitions.copies.append([]), wait_group=finish_copies
    )
    smem = types.SimpleNamespace(
        allocate_rows=lambda dtype, count, depth: allocate(dtype, [count // _SWIZZLE_ROWS, _SWIZZLE_ROWS, depth]),
        rows=lambda buffer, eights, shape, layout: buffer.index(eights).reinterpret(shape, layout),
        reinterpret=_Shared.reinterpret,
    )
    modules = {"async_copy": async_copy, "gl": gl, "mbarrier": mbarrier, "hopper": hopper, "tma": tma, "smem": smem}
    return modules | {"ampere": types.SimpleNamespace(mma_v2=mma_sync)}
