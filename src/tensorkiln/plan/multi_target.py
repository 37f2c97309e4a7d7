"""Multi-target engines: merging several targets' engines with shared weights, and extracting one."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from tensorkiln.dtypes import Array
from tensorkiln.plan import blob, memory
from tensorkiln.plan.schema import Bundle, Program, Region, Target


def joined(parts: Sequence[Bundle], origins: Sequence[Mapping[int, Hashable]]) -> Bundle:
    """The parts differ in nothing but their programs, code and weights, and the preferred one comes first.

    Regions are shared if they have the same bytes and, by part and offset, the same origin or none.
    """

    def identify(part: int, region: Region) -> Hashable:
        digest = hashlib.sha256()
        for chunk in blob.chunks(parts[part].weights, region.offset, region.bytes):
            digest.update(chunk.data)
        return digest.digest(), origins[part].get(region.offset)

    return parts[0] if len(parts) == 1 else _repacked(parts, identify)


def moved_weights(before: Sequence[Program], after: Sequence[Program]) -> dict[int, int]:
    """By its offset in the first, where each region of weights is in the same programs of another bundle."""
    pairs = (
        pair for old, new in zip(before, after, strict=True) for pair in zip(old.regions, new.regions, strict=True)
    )
    return {old.offset: new.offset for old, new in pairs if old.space == "weights" and old.bytes}


def part_for(bundle: Bundle, target: Target, *, compact: bool) -> Bundle:
    """One target's programs and code. With `compact`, the weights that it does not use are left out, in a copy."""
    programs = bundle.plan.programs_for(target)
    if len(programs) == len(bundle.plan.programs):
        return bundle
    modules = {entry.module: bundle.modules[entry.module] for program in programs for entry in program.entries}
    part = Bundle(dataclasses.replace(bundle.plan, programs=programs), modules, bundle.weights, bundle.extras)
    return _repacked([part], lambda _, region: region) if compact else part


def constants_of(programs: Iterable[Program]) -> list[Region]:
    """Each once, in the order of first use."""
    return list(dict.fromkeys(own for program in programs for own in program.regions if own.space == "weights"))


def _repacked(parts: Sequence[Bundle], identify: Callable[[int, Region], Hashable]) -> Bundle:
    places: dict[Hashable, tuple[int, Iterable[Array]]] = {}
    programs: list[Program] = []
    end = 0
    for number, part in enumerate(parts):
        moved: dict[Region, Region] = {}
        for region in constants_of(part.plan.programs):
            if (key := identify(number, region)) not in places:
                places[key] = (end, blob.chunks(part.weights, region.offset, region.bytes))
                end += memory.aligned(region.bytes)
            moved[region] = dataclasses.replace(region, offset=places[key][0])
        programs += [
            dataclasses.replace(program, regions=tuple(moved.get(region, region) for region in program.regions))
            for program in part.plan.programs
        ]
    with blob.BlobWriter(end, may_spill=len(parts) > 1) as writer:
        for offset, contents in places.values():
            writer.write(offset, contents)
        weights = writer.finish()
    modules = {name: code for part in parts for name, code in part.modules.items()}
    return Bundle(dataclasses.replace(parts[0].plan, programs=tuple(programs)), modules, weights, parts[0].extras)
