"""Workarounds for ptxas miscompilations: rewriting valid PTX that it assembles wrongly."""

from __future__ import annotations

import functools
import re

_STORE = re.compile(r"^[ \t]*((?:@!?%p\d+ )?st\.[\w.:]*\.b(8|16|32)\s+\[[^]]*\],)([^;]*);", re.MULTILINE)
_PAIRED = re.compile(r"^[ \t]*((?:add|min|max)\.[su]16)x2\s+(%r\d+), ([^,;]+), ([^,;]+);", re.MULTILINE)
_FLOAT8_PAIR = re.compile(r"cvt\.[\w.]*e4m3x2\.f\w+\s+(%rs\d+),")
_JOINING = re.compile(r"^[ \t]*((?:@!?%p\d+ )?(?:mov|st)\.[^,;{]*, *)\{([^}]*)\};", re.MULTILINE)
_ACCUMULATORS = re.compile(r"wgmma\.mma_async\S*\s+\{([^}]*)\}")
_COPY = re.compile(r"mov\.[bf]32\s+(%r\d+), (%r\d+);")
_ROUNDING = re.compile(r"(cvt\.rn\.b?f16\.f32\s+%rs\d+,) (%r\d+);")
_STATEMENT = r"(?m)^[ \t]*(?:@!?%p\d+\s+)?"
_MISSED_STORE = re.compile(rf"{_STATEMENT}st\.\S*\.[bsu](?:(?:8|16)\s[^];]*\],[^;]*%rd?|32\s[^];]*\],[^;]*%rd)\d+")
_MISSED_PAIR = re.compile(rf"{_STATEMENT}(?:add|min|max)\.[su]16x2\s[^;]*")
"""Looser than the patterns that are rewritten. What has been rewritten is in braces, and so is not matched."""
_REGISTER_BITS = {"%r": 32, "%rd": 64}
_FIRST_WITH_RIGHT_NARROW_STORES = (13, 1)


def repaired(ptx: str, ptxas_release: tuple[int, int]) -> str:
    """Only the narrow stores are known to be mended in any release. Raises RuntimeError if a form is missed."""
    if codes := frozenset(_FLOAT8_PAIR.findall(ptx)):
        ptx = _JOINING.sub(functools.partial(_joined_apart, codes), ptx)
    if accumulators := _accumulators(ptx):
        ptx = _ROUNDING.sub(lambda own: _anchored(*own.groups()) if own[2] in accumulators else own[0], ptx)
    if ptxas_release < _FIRST_WITH_RIGHT_NARROW_STORES:
        ptx = _without(_MISSED_STORE, _STORE.sub(_narrow_first, ptx))
    if ".target sm_6" in ptx:  # Pascal's atomics are all relaxed, and may not say so.
        ptx = ptx.replace("atom.global.gpu.relaxed.", "atom.global.")
    return _without(_MISSED_PAIR, _PAIRED.sub(_in_halves, ptx))


def _without(unsafe: re.Pattern[str], ptx: str) -> str:
    if missed := unsafe.search(ptx):
        raise RuntimeError(f"ptxas may assemble `{' '.join(missed[0].split())}` wrongly")
    return ptx


def _accumulators(ptx: str) -> set[str]:
    """The registers that wgmmas write, and their copies."""
    registers = {name.strip() for own in set(_ACCUMULATORS.findall(ptx)) for name in own.split(",")}
    for copy, original in _COPY.findall(ptx) if registers else ():
        if original in registers:
            registers.add(copy)
    return registers


def _anchored(conversion: str, operand: str) -> str:
    """ptxas merges two conversions to 16 bits into one, which it may put above the wait for their wgmma.

    An addition of -0 changes no value, and stays below the wait.
    """
    return f"{{ .reg .f32 awaited; add.rn.f32 awaited, {operand}, 0f80000000; {conversion} awaited; }}"


def _joined_apart(codes: frozenset[str], statement: re.Match[str]) -> str:
    """ptxas merges two conversions to FP8 that fill one register. If it finds them equal, it leaves one half unset."""
    halves, lines = [name.strip() for name in statement[2].split(",")], []
    for place in range(0, len(halves) - 1, 2):
        low, high = halves[place : place + 2]
        if low in codes and high in codes:
            halves[place : place + 2] = f"half{place}", f"half{place + 1}"
            lines += [f"cvt.u32.u16 word0, {low}", f"cvt.u32.u16 word1, {high}", "prmt.b32 word0, word0, word1, 0x5410"]
            lines.append(f"mov.b32 {{half{place}, half{place + 1}}}, word0")
    declared = f".reg .b32 word<2>; .reg .b16 half<{len(halves)}>"
    return f"{{ {declared}; {'; '.join(lines)}; {statement[1]}{{{', '.join(halves)}}}; }}" if lines else statement[0]


def _in_halves(instruction: re.Match[str]) -> str:
    """LLVM pairs small indices in one register. ptxas can drop a constant that is added to such a pair."""
    operation, result, *operands = instruction.groups()
    lines = [".reg .b32 pair", ".reg .b16 low<2>, high<2>"]
    for place, operand in enumerate(operands):
        lines += [f"mov.b32 pair, {operand}", f"mov.b32 {{low{place}, high{place}}}, pair"]
    lines += [f"{operation} {half}0, {half}0, {half}1" for half in ("low", "high")]
    return f"{{ {'; '.join(lines)}; mov.b32 {result}, {{low0, high0}}; }}"


def _narrow_first(store: re.Match[str]) -> str:
    """LLVM stores the low bits of a register by naming all of it. If it holds a float, ptxas converts that instead."""
    bits, narrowing = max(int(store[2]), 16), list[str]()

    def narrowed(register: re.Match[str]) -> str:
        if (wide := _REGISTER_BITS[register[1]]) <= bits:
            return register[0]
        name = f"low{len(narrowing)}"
        narrowing.append(f".reg .b{bits} {name}; cvt.u{bits}.u{wide} {name}, {register[0]};")
        return name

    values = re.sub(r"(%rd?)\d+", narrowed, store[3])
    return f"{{ {' '.join(narrowing)} {store[1]}{values}; }}" if narrowing else store[0]
