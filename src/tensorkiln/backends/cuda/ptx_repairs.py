"""Rewriting the right PTX that Triton's ptxas turns into wrong code."""

from __future__ import annotations

import re

_STORE = re.compile(r"^[ \t]*((?:@!?%p\d+ )?st\.[\w.:]*\.b(8|16|32)\s+\[[^]]*\],)([^;]*);", re.MULTILINE)
_PAIRED = re.compile(r"^[ \t]*((?:add|min|max)\.[su]16)x2\s+(%r\d+), ([^,;]+), ([^,;]+);", re.MULTILINE)
_REGISTER_BITS = {"%r": 32, "%rd": 64}


def repaired(ptx: str) -> str:
    return _PAIRED.sub(_in_halves, _STORE.sub(_narrow_first, ptx))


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
