"""Turning a part's rows into its file of results."""

from __future__ import annotations

import pyarrow as pa

from tensorkiln import Error
from tensorkiln.distributed.batch.columns import write_column
from tensorkiln.distributed.batch.reader import Reader
from tensorkiln.distributed.batch.sources import ERROR, FILE, ROW, Part
from tensorkiln.distributed.runner import Runner
from tensorkiln.distributed.signature import Signature
from tensorkiln.dtypes import DType


class Worker:
    def __init__(self, runner: Runner, signature: Signature, kept: pa.Schema) -> None:
        self.runner = runner
        self._signature, self._kept = signature, kept
        self._reader = Reader(signature.inputs)

    def run(self, part: Part) -> pa.Table:
        """A bad row keeps its place, with null outputs. Raises InputError if the file can't be read."""
        rows, table = self._reader.read(part)
        ran = iter(self.runner.run([row for row in rows if not isinstance(row, Error)]))
        answers = [row if isinstance(row, Error) else next(ran) for row in rows]
        present = [] if table is None else table.column_names
        columns = {
            field.name: table[field.name].cast(field.type, safe=False)
            if table is not None and field.name in present
            else pa.nulls(len(rows), field.type)
            for field in self._kept
        }
        for info in self._signature.outputs:
            has_rows = self._signature.has_rows(info)
            tensors = (None if isinstance(answer, Error) else answer[info.name] for answer in answers)
            cells = [tensor[0, ...] if has_rows and tensor is not None else tensor for tensor in tensors]
            columns[info.name] = write_column(cells, DType(info.dtype), len(info.shape) - has_rows)
        columns[FILE] = pa.repeat(part.source.name, len(rows))
        columns[ROW] = pa.array(range(part.start, part.stop), pa.int64())
        columns[ERROR] = pa.array([str(each) if isinstance(each, Error) else None for each in answers], pa.string())
        return pa.table(columns)
