"""Checking sm_90 machine code for a read of an accumulator that a wgmma may still be writing.

ptxas can put an instruction of its own making above the wait that the PTX has before it. The result is then a partial
sum, or is right only by luck of timing. nvdisasm would add a quarter of a second to each kernel's compilation,
so the few fields that matter are read here. An instruction is 128 bits:

| Bits | Hold |
|---|---|
| 0 to 8, 9 to 11 | The opcode, and the form of its operands |
| 12 to 15 | The predicate that guards it |
| 16, 24, 32 and 64, with the seven after | The registers of the result, and of three operands |
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.backends import elf

_BYTES = 16
_BRANCH, _EXIT, _WARPGROUP, _INTEGER_WGMMA = 0x147, 0x14D, 0x1C5, 0x1F1
_WGMMAS = range(0x1F0, 0x1F4)
_ARITHMETIC = frozenset((*range(0x80), *range(0x100, 0x110)))
"""On a thread's own registers. Nothing else is moved across a wait."""
_WITH_A_FOURTH_PREDICATE = 0x0C, 0x1C
"""ISETP and PLOP3 keep it where others have their third operand."""
_ALL_IN_REGISTERS = 1
_ZERO_REGISTER = 255
_NONE = 7
"""As a predicate, or as the scoreboard of a wgmma that does not commit its group."""
_INTEGER_WIDTHS = (8, 16, 24, *range(32, 257, 16))
_MOST_GROUPS = 8


def check_accumulators(cubin: bytes) -> None:
    """Raises RuntimeError if any path reads one too early."""
    for section in elf.sections_of(cubin):
        if section.flags & elf.EXECUTABLE:
            starts = range(0, len(section.data), _BYTES)
            code = [int.from_bytes(section.data[start : start + _BYTES], "little") for start in starts]
            for place, register in _early_reads(code):
                raise RuntimeError(f"ptxas reads R{register} at {place * _BYTES:#x}, before its wgmma has ended")


def _early_reads(code: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Follows each wgmma, counting the groups that are committed from its own on, until a wait covers it."""
    paths = [(place, _accumulator(word), 0) for place, word in enumerate(code) if _opcode(word) in _WGMMAS]
    seen = set(paths)
    while paths:
        place, registers, groups = paths.pop()
        word = code[place]
        yield from ((place, own) for own in _operands(word) if own in registers)
        if _opcode(word) in _WGMMAS and _field(word, 84, 3) != _NONE:
            groups = min(groups + 1, _MOST_GROUPS)
        elif _opcode(word) == _WARPGROUP and _field(word, 47, 1) and groups > _field(word, 72, 3):
            continue
        following = {(own, registers, groups) for own in _successors(word, place) if own < len(code)} - seen
        seen |= following
        paths += following


def _field(word: int, start: int, bits: int = 8) -> int:
    return word >> start & (1 << bits) - 1


def _opcode(word: int) -> int:
    return _field(word, 0, 9)


def _accumulator(wgmma: int) -> range:
    """As if its sums were 32 bits, which ours all are."""
    first, shape = _field(wgmma, 16), _field(wgmma, 53, 6)
    columns = _INTEGER_WIDTHS[shape // 3] if _opcode(wgmma) == _INTEGER_WGMMA else 8 * (shape % 32 + 1)
    return range(first, min(first + columns // 2, _ZERO_REGISTER))


def _operands(word: int) -> Iterator[int]:
    if _opcode(word) in _ARITHMETIC:
        yield _field(word, 24)
        if _field(word, 9, 3) == _ALL_IN_REGISTERS:
            yield _field(word, 32)
        if _opcode(word) not in _WITH_A_FOURTH_PREDICATE:
            yield _field(word, 64)


def _successors(word: int, place: int) -> Iterator[int]:
    """A call is passed over, as only the slow paths of arithmetic are called."""
    is_certain = _field(word, 12, 4) == _field(word, 87, 4) == _NONE and not _field(word, 32, 2)
    if not (is_certain and _opcode(word) in (_BRANCH, _EXIT)):
        yield place + 1
    if _opcode(word) == _BRANCH:
        distance = _field(word, 16) | _field(word, 34, 47) << 8
        yield place + 1 + (distance - (_field(word, 81, 1) << 55)) * 4 // _BYTES
