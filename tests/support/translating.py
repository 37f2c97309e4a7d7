"""Running Triton's front end once for each kind of call, as its compiler does, rather than at every call.

The front end checks, promotes and broadcasts by types and constants alone. What it asks of the builder for one call of
a built-in is therefore what it would ask for any other with the same types and constants.
"""

import dataclasses

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic

_MOST_TRANSLATIONS = 500


@dataclasses.dataclass(frozen=True)
class _Unknown:
    """Stands for a handle that differs from call to call: an operand's, or a step's result."""

    place: int
    data = np.empty(0)
    """The front end asks `if mask`, to which the interpreter says yes unless it has a single number to look at."""


class _Translation:
    """The builder's steps for a call. It takes them down by standing in for the builder."""

    def __init__(self, builder, builtin, arguments, options):
        self._builder, self._steps, self._count = builder, [], 0
        self._result = builtin(
            *[self._hidden(argument) for argument in arguments],
            **{name: self._hidden(option) for name, option in options.items()},
            _semantic=TritonSemantic(self),
        )

    def _unknown(self):
        self._count += 1
        return _Unknown(self._count - 1)

    def _hidden(self, argument):
        assert not (isinstance(argument, list | tuple) and any(isinstance(item, tl.tensor) for item in argument))
        return tl.tensor(self._unknown(), argument.type) if isinstance(argument, tl.tensor) else argument

    def __getattr__(self, name):
        if not callable(method := getattr(self._builder, name)):
            return method

        def take_down(*arguments):
            gaps = [(gap, item.place) for gap, item in enumerate(arguments) if isinstance(item, _Unknown)]
            if not gaps and name not in ("create_get_program_id", "create_get_num_programs"):
                return method(*arguments)
            self._steps.append((method, list(arguments), gaps))
            return self._unknown()

        return take_down

    def run(self, handles):
        for method, fixed, gaps in self._steps:
            arguments = fixed.copy()
            for gap, place in gaps:
                arguments[gap] = handles[place]
            handles.append(method(*arguments))
        result = object.__new__(tl.tensor)
        result.__dict__ = self._result.__dict__.copy()
        if type(result.handle) is _Unknown:
            result.handle = handles[result.handle.place]
        return result


def translated(builtin, builder):
    """A built-in that takes tensors and constants and gives a tensor, bound to the interpreter's builder."""
    translations = {}

    def call(*arguments, **options):
        key, handles = [*options], []
        for argument in (*arguments, *options.values()) if options else arguments:
            if type(argument) is tl.tensor:
                key.append(argument.type.name)
                handles.append(argument.handle)
            else:
                key.append((repr(argument),))  # Unlike equality, it tells 0 from 0.0, -0.0 and False.
        key = tuple(key)
        if (translation := translations.get(key)) is None:
            if len(translations) == _MOST_TRANSLATIONS:
                translations.clear()
            translation = translations[key] = _Translation(builder, builtin, arguments, options)
        return translation.run(handles)

    return call
