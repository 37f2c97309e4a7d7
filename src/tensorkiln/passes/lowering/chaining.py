"""Finding the back-to-back GEMMs, and convolutions with max pools, that could run as one kernel. The tuner picks."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.kernels import Chain, Contraction, FusedKernel, GemvKernel, Kernel, LoopKernel, Pooled, Slot
from tensorkiln.ir.scalars import Load, Scalar, Store
from tensorkiln.ir.steps import Buffer, Call, Routine, Step, users_in
from tensorkiln.passes.lowering.pools import max_pool_of
from tensorkiln.passes.lowering.rebasing import with_whole_offsets

CHAIN = "chain"
"""The kind of call that this makes."""
_REACH = 12
"""How many steps a member may be from the body."""


@dataclass(frozen=True)
class FusionCandidate:
    """Some of a routine's steps, by their places, and the one call that could run at the place of the `body`."""

    places: tuple[int, ...]
    body: int
    call: Call


def fusion_candidates(routine: Routine) -> Iterator[FusionCandidate]:
    """Every chain that could be fused. Two may share members."""
    finder = _Finder(routine)
    for body in finder.gemms:
        yield from finder.pooled(body)
        for side, tail in itertools.product((None, *finder.sides(body)), (None, *finder.tails(body))):
            fed = [place for place in (side, body) if place is not None]
            for head in (None, *dict.fromkeys(head for place in fed for head in finder.heads(place))):
                if (head, side, tail) != (None, None, None) and (call := finder.joined(head, side, body, tail)):
                    yield FusionCandidate(tuple(place for place in (head, *fed, tail) if place is not None), body, call)


def chained(routine: Routine, chosen: Sequence[FusionCandidate]) -> Routine:
    """The routine with these chains fused. One that conflicts with an earlier one is left out."""
    steps: list[Step | None] = list(routine.steps)
    made: list[FusionCandidate] = []
    for candidate in chosen:
        if not any(_overtakes(candidate, other) or _overtakes(other, candidate) for other in made):
            made.append(candidate)
            for place in candidate.places:
                steps[place] = candidate.call if place == candidate.body else None
    return dataclasses.replace(routine, steps=[step for step in steps if step is not None])


def _overtakes(one: FusionCandidate, other: FusionCandidate) -> bool:
    """Whether it would change a buffer, such as a loop's state, too soon for the other, as their members both move."""
    return one.body < other.body and any(
        earlier < place and writer.written in reader.all_read
        for place, writer in zip(one.places, one.call.members, strict=True)
        for earlier, reader in zip(other.places, other.call.members, strict=True)
    )


class _Finder:
    def __init__(self, routine: Routine) -> None:
        self._steps = list(map(with_whole_offsets, routine.steps))
        self._ports = {*routine.inputs.values(), *routine.outputs.values()}
        self._users = users_in(routine)
        self.gemms: dict[int, tuple[Call, Contraction]] = {}
        for place, step in enumerate(self._steps):
            if isinstance(step, Call) and isinstance(step.kernel, Contraction) and _can_chain(step, step.kernel):
                self.gemms[place] = step, step.kernel

    def _near(self, place: int, direction: int) -> Iterator[int]:
        """The GEMMs over the same rows, up to the first step that is not a call."""
        _, kernel = self.gemms[place]
        for other in range(place + direction, place + direction * _REACH, direction):
            if not (0 <= other < len(self._steps) and isinstance(self._steps[other], Call)):
                return
            if other in self.gemms:
                _, own = self.gemms[other]
                if (own.m, own.arithmetic) == (kernel.m, kernel.arithmetic):
                    yield other

    def _feeds(self, producer: int, consumer: int) -> bool:
        """Whether one's result is exactly the other's left operand."""
        (making, made), (taking, taken) = self.gemms[producer], self.gemms[consumer]
        if making.written is not taking.buffers[taken.left.buffer] or made.store.conditions or taken.left.conditions:
            return False
        offset = sizes.substitute(taken.left.offset, {taken.k: made.n})
        return (taken.tap.extent, taken.k.extent, offset) == (1, made.n.extent, made.store.offset)

    def heads(self, place: int) -> Iterator[int]:
        return (other for other in self._near(place, -1) if self._feeds(other, place))

    def tails(self, place: int) -> Iterator[int]:
        return (other for other in self._near(place, 1) if self._feeds(place, other))

    def sides(self, place: int) -> Iterator[int]:
        call, kernel = self.gemms[place]
        for other in self._near(place, -1):
            making, made = self.gemms[other]
            reads = {
                load.indices
                for load in scalars.loads(kernel.store.value)
                if call.buffers[load.buffer] is making.written
            }
            if made.n == kernel.n and reads == {(made.store.offset,)} and not made.store.conditions:
                yield other

    def joined(self, head: int | None, side: int | None, body: int, tail: int | None) -> Call | None:
        roles = (head, side, body, tail)
        places = [place for place in roles if place is not None]
        calls = [self.gemms[place][0] for place in places]
        written = [call.written for call in calls]
        hidden = [own for own in written[:-1] if own not in self._ports and set(self._users[own]) <= set(places)]
        if (
            len(set(written)) < len(written)
            or any(buffer not in hidden for buffer in written[: places.index(body)])
            or not all(self._can_move(place, body, places) for place in places)
            or not self._has_only_links(head, side, body, tail)
        ):
            return None
        buffers, slots, kernels = _on_shared_slots(calls, hidden)
        members = {place: own for place, own in zip(places, kernels, strict=True) if isinstance(own, Contraction)}
        first, beside, last = (None if place is None else members[place] for place in (head, side, tail))
        return _call(Chain(slots, kernels[-1].store, first, beside, members[body], last), buffers, calls)

    def pooled(self, place: int) -> Iterator[FusionCandidate]:
        call, _ = self.gemms[place]
        last = self._users[call.written][-1]
        if call.written in self._ports or len(self._users[call.written]) != 2 or not 0 < last - place < _REACH:
            return
        consumer = self._steps[last]
        if not (isinstance(consumer, Call) and isinstance(consumer.kernel, LoopKernel) and consumer.kernel.reductions):
            return
        if consumer.is_timeable and consumer.written not in call.buffers and self._can_move(place, last, [place]):
            buffers, slots, (gemm, pool) = _on_shared_slots([call, consumer], [call.written])
            assert isinstance(gemm, Contraction)
            assert isinstance(pool, LoopKernel)
            if geometry := max_pool_of(gemm, pool):
                kernel = Pooled(slots, pool.store, gemm, pool, *geometry)
                yield FusionCandidate((place, last), last, _call(kernel, buffers, [call, consumer]))

    def _can_move(self, place: int, to: int, members: Sequence[int]) -> bool:
        call, _ = self.gemms[place]
        between = (self._steps[at] for at in range(min(place, to), max(place, to)) if at not in members)
        return all(
            isinstance(other, Call) and call.written not in other.buffers and other.written not in call.buffers
            for other in between
        )

    def _has_only_links(self, head: int | None, side: int | None, body: int, tail: int | None) -> bool:
        """Whether the members read what they write in no other way than their roles say."""
        producers = {self.gemms[place][0].written: place for place in (head, side, body, tail) if place is not None}
        for place in producers.values():
            call, kernel = self.gemms[place]
            feeder = producers.get(call.buffers[kernel.left.buffer])
            allowed = {side: head, body: head, tail: body}.get(place)
            if feeder is not None and not (feeder == allowed and self._feeds(feeder, place)):
                return False
            read = {producers.get(call.buffers[load.buffer]) for load in scalars.loads(kernel.store.value)}
            if read - {None, side if place == body else None}:
                return False
        return True


def _can_chain(call: Call, kernel: Contraction) -> bool:
    if kernel.has_prologue or kernel.extra_stores or isinstance(kernel, GemvKernel):
        return False
    is_simple = (
        kernel.has_weights and kernel.batch.extent == 1 and not kernel.reductions and not kernel.needs_wide_indices
    )
    return call.is_timeable and is_simple and not kernel.left.is_gather and kernel.arithmetic.operands.bits <= 16


def _call(kernel: FusedKernel, buffers: tuple[Buffer, ...], members: Sequence[Call]) -> Call:
    layers = tuple(dict.fromkeys(layer for call in members for layer in call.layers))
    return dataclasses.replace(
        members[-1], kernel=kernel, buffers=buffers, layers=layers, kind=CHAIN, members=tuple(members)
    )


def _on_shared_slots(
    calls: Sequence[Call], hidden: Sequence[Buffer]
) -> tuple[tuple[Buffer, ...], tuple[Slot, ...], list[Kernel]]:
    """The buffers that are not hidden, their slots, and the calls' kernels over those slots and then the hidden."""
    slots = {buffer: slot for call in calls for buffer, slot in zip(call.buffers, call.kernel.slots, strict=True)}
    shown = tuple(buffer for buffer in slots if buffer not in hidden)
    numbers = {buffer: number for number, buffer in enumerate((*shown, *hidden))}
    all_slots = tuple(slots[buffer] for buffer in numbers)
    kernels = [_renumbered(call.kernel, all_slots, [numbers[own] for own in call.buffers]) for call in calls]
    return shown, all_slots[: len(shown)], kernels


def _renumbered(kernel: Kernel, slots: tuple[Slot, ...], numbers: Sequence[int]) -> Kernel:
    def moved(load: Load) -> Load:
        return dataclasses.replace(rewriter.load(load), buffer=numbers[load.buffer])

    def replace(node: Scalar) -> Scalar | None:
        if isinstance(node, scalars.Reduction):
            return dataclasses.replace(node, body=rewriter.scalar(node.body))
        return moved(node) if isinstance(node, Load) else None

    rewriter = scalars.Substitution({}, replace=replace)
    address = moved(kernel.store.address)
    store = Store(address.buffer, address.offset, rewriter.scalar(kernel.store.value), address.conditions)
    if isinstance(kernel, Contraction):
        kernel = dataclasses.replace(kernel, left=moved(kernel.left), right=moved(kernel.right))
    return dataclasses.replace(kernel, slots=slots, store=store)
