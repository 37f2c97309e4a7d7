"""Running many requests in few runs of an engine, so that each gets what it would alone."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import numpy as np

from tensorkiln import Engine, InputError, PluginError
from tensorkiln.distributed.signature import Signature, Tensors, rows_of
from tensorkiln.dtypes import Array, DType

Answer: TypeAlias = Tensors | InputError | PluginError

ROWS_INTERACT = "This model's rows affect each other, so it now runs without batching. To start so, use --batch-size 1."

# Another batch size can take other kernels, which round differently.
_TOLERANCE = 0.02


class Runner:
    def __init__(self, engine: Engine, signature: Signature) -> None:
        self._context = engine.context()
        self._signature = signature
        self._stacks_run = 0
        self.rows_interact = False

    def run(self, requests: Sequence[Tensors]) -> list[Answer]:
        """An answer for each. Raises DeviceError, which is no one request's fault."""
        answers: dict[int, Answer] = {}
        for places in self._groups(requests):
            answers.update(zip(places, self._answer([requests[place] for place in places]), strict=True))
        return [answers[place] for place in range(len(requests))]

    def _groups(self, requests: Sequence[Tensors]) -> list[list[int]]:
        groups: list[list[int]] = []
        filling: dict[Hashable, tuple[list[int], int]] = {}
        for place, request in enumerate(requests):
            kind = self._signature.kind(request)
            group, room = filling.get(kind, ([], 0))
            rows = rows_of(request) if self._signature.stacks else 1
            if not group or rows > room:
                group, room = [], self._signature.room(request)
                groups.append(group)
            group.append(place)
            filling[kind] = group, room - rows
        return groups

    def _answer(self, group: Sequence[Tensors]) -> Sequence[Answer]:
        if len(group) > 1 and not self.rows_interact:
            try:
                answers = self._run_stacked(group)
                if self._hold_alone(group, answers):
                    return answers
                self.rows_interact = True
            except (InputError, PluginError):
                pass  # Running each alone finds whose fault it is.
        return [self._answer_alone(request) for request in group]

    def _answer_alone(self, request: Tensors) -> Answer:
        try:
            if self.rows_interact or not self._signature.room(request):
                return self._context.run(request)
            return self._run_stacked([request])[0]
        except (InputError, PluginError) as error:
            return error

    def _run_stacked(self, group: Sequence[Tensors]) -> list[Tensors]:
        ends = list(itertools.accumulate(map(rows_of, group), initial=0))
        spare = self._signature.padded_rows(group[0], ends[-1]) - ends[-1]
        stacked = {
            name: np.concatenate([*(request[name] for request in group), *[last[-1:]] * spare])
            for name, last in group[-1].items()
        }
        outputs = self._context.run(stacked)
        return [{name: own[start:stop] for name, own in outputs.items()} for start, stop in itertools.pairwise(ends)]

    def _hold_alone(self, group: Sequence[Tensors], answers: Sequence[Tensors]) -> bool:
        """Shapes can't show that the first axis is a batch, so the 1st, 2nd, 4th, 8th... stacks are sampled."""
        self._stacks_run += 1
        if self._stacks_run.bit_count() > 1:
            return True
        return all(
            _close(answers[end][name], alone)
            for end in (0, -1)
            for name, alone in self._run_stacked([group[end]])[0].items()
        )


def _close(stacked: Array, alone: Array) -> bool:
    if stacked.shape != alone.shape or not DType.of(alone.dtype).is_float:
        return np.array_equal(stacked, alone)
    stacked, alone = stacked.astype(np.float64), alone.astype(np.float64)
    scale = np.abs(alone[np.isfinite(alone)]).max(initial=0)
    return np.allclose(stacked, alone, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)
