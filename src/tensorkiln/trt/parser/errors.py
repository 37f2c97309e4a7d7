"""What the parser reports about a model."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.trt.enums import Enum
from tensorkiln.trt.error_policy import Logged, Scoped, pick
from tensorkiln.trt.logger import ILogger


class ErrorCode(Enum):
    SUCCESS = 0
    INTERNAL_ERROR = 1
    MEM_ALLOC_FAILED = 2
    MODEL_DESERIALIZE_FAILED = 3
    INVALID_VALUE = 4
    INVALID_GRAPH = 5
    INVALID_NODE = 6
    UNSUPPORTED_GRAPH = 7
    UNSUPPORTED_NODE = 8
    UNSUPPORTED_NODE_ATTR = 9
    UNSUPPORTED_NODE_INPUT = 10
    UNSUPPORTED_NODE_DATATYPE = 11
    UNSUPPORTED_NODE_DYNAMIC = 12
    UNSUPPORTED_NODE_SHAPE = 13
    REFIT_FAILED = 14


@dataclass(frozen=True, repr=False)
class ParserError:
    _code: ErrorCode
    _description: str
    _node: int = -1
    _node_name: str = ""
    _node_operator: str = ""

    def code(self) -> ErrorCode:
        return self._code

    def desc(self) -> str:
        return self._description

    def node(self) -> int:
        """Its place in the model's graph, or -1 if the error is not one node's."""
        return self._node

    def node_name(self) -> str:
        return self._node_name

    def node_operator(self) -> str:
        return self._node_operator

    def file(self) -> str:
        return "tensorkiln"

    def line(self) -> int:
        return 0

    def func(self) -> str:
        return "parse"

    def local_function_stack(self) -> list[str]:
        return []

    def local_function_stack_size(self) -> int:
        return 0

    def __repr__(self) -> str:
        problem = f"({self.func()}): {self._code.name}: {self._description}"
        if self._node < 0:
            return problem
        return f"In node {self._node} with name: {self._node_name} and operator: {self._node_operator} {problem}"


class ParserErrors(Logged, Scoped):
    """The list of errors that a parser and a parser's refitter keep."""

    def __init__(self, logger: ILogger) -> None:
        super().__init__(logger)
        self._errors: list[ParserError] = []

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError:
        return pick(self._errors, index, "error")

    def clear_errors(self) -> None:
        self._errors.clear()
