"""ICudaEngine, which adds the creation of contexts and inspectors to `EngineBase`."""

from __future__ import annotations

from typing import ClassVar

from tensorkiln.trt.enums import ExecutionContextAllocationStrategy
from tensorkiln.trt.error_policy import expect, reported
from tensorkiln.trt.running.context import IExecutionContext
from tensorkiln.trt.running.engine_base import EngineBase
from tensorkiln.trt.running.inspector import EngineInspector


class IRuntimeConfig:
    _strategy = ExecutionContextAllocationStrategy.STATIC

    def set_execution_context_allocation_strategy(
        self, strategy: ExecutionContextAllocationStrategy = ExecutionContextAllocationStrategy.STATIC
    ) -> None:
        self._strategy = expect(strategy, ExecutionContextAllocationStrategy, "A strategy")

    def get_execution_context_allocation_strategy(self) -> ExecutionContextAllocationStrategy:
        return self._strategy


class ICudaEngine(EngineBase):
    _CONTEXT: ClassVar[type[IExecutionContext]] = IExecutionContext

    def create_engine_inspector(self) -> EngineInspector:
        return EngineInspector(self)

    def create_runtime_config(self) -> IRuntimeConfig:
        return IRuntimeConfig()

    @reported(None)
    def create_execution_context(
        self, strategy: ExecutionContextAllocationStrategy | IRuntimeConfig = ExecutionContextAllocationStrategy.STATIC
    ) -> IExecutionContext:
        strategy = strategy._strategy if isinstance(strategy, IRuntimeConfig) else strategy
        return self._CONTEXT(self, owns_memory=strategy is not ExecutionContextAllocationStrategy.USER_MANAGED)

    def create_execution_context_without_device_memory(self) -> IExecutionContext | None:
        return self.create_execution_context(ExecutionContextAllocationStrategy.USER_MANAGED)
