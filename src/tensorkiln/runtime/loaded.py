"""A program on its device: code and weights that all contexts share, and its launches for given shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.plan.schema import Bundle, Launch, Program
from tensorkiln.runtime.device import Device, Dispatch, Function, Memory
from tensorkiln.runtime.shapes import Shapes, resolve


@dataclass(frozen=True)
class LoadedProgram:
    program: Program
    device: Device
    functions: Sequence[Function]
    weights: Memory

    @staticmethod
    def load(bundle: Bundle, program: Program, device: Device) -> LoadedProgram:
        with device.active():
            return LoadedProgram(
                program, device, device.load(bundle.modules, program.entries), device.hold(bundle.weights)
            )


class Specialisation:
    """The launches for one set of input shapes and one arena. Ports are numbered inputs first."""

    def __init__(self, loaded: LoadedProgram, shapes: Shapes, arena: Memory) -> None:
        program = loaded.program
        sizes = resolve(program, shapes)
        self.output_shapes = [tuple(sizes[size] for size in port.shape) for port in program.outputs]
        self.launches = [step for step in program.steps if isinstance(step, Launch) and sizes[step.grid] > 0]
        self._addresses = [0] * (len(program.inputs) + len(program.outputs))
        self._uses: list[list[tuple[int, int]]] = [[] for _ in self._addresses]
        bases = {"arena": arena.address, "weights": loaded.weights.address}
        dispatches: list[Dispatch] = []
        for step, launch in enumerate(self.launches):
            values = [0] * len(launch.arguments)
            for place, argument in enumerate(launch.arguments):
                if argument.type == "buffer":
                    region = program.regions[argument.value]
                    if region.space in bases:
                        values[place] = bases[region.space] + region.offset
                    else:
                        self._uses[region.offset + len(program.inputs) * (region.space == "output")].append(
                            (step, place)
                        )
                elif argument.type != "null":
                    values[place] = sizes[argument.value]
            dispatches.append(Dispatch(loaded.functions[launch.entry], sizes[launch.grid], values, launch.overlap))
        self.script = loaded.device.script(dispatches)

    def point_at(self, addresses: Sequence[int]) -> None:
        for port, address in enumerate(addresses):
            if address != self._addresses[port]:
                self._addresses[port] = address
                for step, place in self._uses[port]:
                    self.script.set_argument(step, place, address)
