"""From LLVM IR to a flat piece of position-independent code that starts with its one function."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from tensorkiln.backends import elf
from tensorkiln.backends.code import Binary, Source
from tensorkiln.backends.cpu.isa import InstructionSet
from tensorkiln.backends.cpu.llvm.relocations import relocator

ALIGNMENT = 64


@dataclass(frozen=True)
class LlvmToolchain:
    isa: InstructionSet

    def compile(self, source: Source) -> Binary:
        return Binary(compile_flat(source.text, self.isa))


def compile_flat(text: str, isa: InstructionSet) -> bytes:
    """No optimisation passes run: the printers emit finished code, and passes would bring in library calls."""
    from llvmlite import binding  # Only workers pay for loading LLVM.

    machine = _machine(isa)
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = isa.triple, str(machine.target_data)
    module.verify()
    return _flatten(machine.emit_object(module), isa)


@functools.cache
def _machine(isa: InstructionSet) -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(isa.triple)
    return target.create_target_machine(
        cpu=isa.llvm_cpu, features=isa.llvm_features, opt=2, reloc="pic", codemodel="small"
    )


def _flatten(elf_bytes: bytes, isa: InstructionSet) -> bytes:
    """Lay out the code and its constants, and resolve the references between them."""
    sections, flat, starts = elf.sections_of(elf_bytes), bytearray(), dict[int, int]()
    # Large constants go last, as AArch64's references reach only a megabyte.
    for number, section in sorted(
        enumerate(sections), key=lambda item: (not item[1].flags & elf.EXECUTABLE, len(item[1].data))
    ):
        if section.flags & elf.ALLOCATED and section.data and section.name != ".eh_frame":
            if section.flags & elf.WRITABLE or section.alignment > ALIGNMENT:
                raise RuntimeError(f"section {section.name} is writable or too strictly aligned")
            flat += bytes(-len(flat) % max(section.alignment, 1))
            starts[number] = len(flat)
            flat += section.data
    for own in elf.relocations_in(sections):
        if own.section in starts:
            relocate = relocator(isa, own.kind)
            if own.target_section not in starts or relocate is None:
                raise RuntimeError(f"the code needs {own.symbol or 'an absolute address'} from outside")
            relocate(flat, starts[own.section] + own.offset, starts[own.target_section] + own.target_offset)
    return bytes(flat)
