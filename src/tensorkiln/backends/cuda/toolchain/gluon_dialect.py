"""The names that generated Gluon source sees, which mean the same with every supported Triton.

`gl`, `ampere`, `hopper`, `mbarrier`, `tma` and `async_copy` are Triton's modules, under the newest release's names.
`smem` is ours: views of shared memory that start at any multiple of eight rows, as a convolution's halo needs. Gluon
itself only indexes in multiples of a view's own size.

Importing this loads Triton, so only compiling workers do.
"""

from __future__ import annotations

import contextlib
import math
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

from triton._C.libtriton import llvm
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.language.core import _unwrap_if_constexpr as unwrap

from tensorkiln.backends.cuda.toolchain.installation import triton_release

_SWIZZLE_ROWS = 8
_SWIZZLE_ALIGNMENT_BYTES = 1024
_MOST_VIEWED_ROWS = 4096
_STRIDES_BY_LAYOUT = triton_release() >= (3, 9)
_ELEMENT_OFFSET = "element_offset $0, $1;"
"""Marks an index that counts elements. It is not PTX, so ptxas refuses one that `element_offsets` has missed."""


def _allocate_rows(dtype: Any, count: Any, depth: Any, _semantic: Any = None) -> Any:
    """Room for `count` rows of `depth` elements, as a buffer for each eight rows.

    Up to Triton 3.8, indexing strides by a buffer's shape while reinterpreting checks the size of its layout. So a
    layout that repeats the eight rows lets a view be larger than the stride.
    """
    elements = _SWIZZLE_ROWS * unwrap(depth)
    bases = [[1 << bit] for bit in range(int(math.log2(elements)))]
    repeats = [] if _STRIDES_BY_LAYOUT else [[0]] * int(math.log2(_MOST_VIEWED_ROWS // _SWIZZLE_ROWS))
    layout = gl.SharedLinearLayout(bases + repeats, alignment=_SWIZZLE_ALIGNMENT_BYTES)
    shape = [unwrap(count) // _SWIZZLE_ROWS, elements]
    return gl.allocate_shared_memory(dtype, shape, layout, _semantic=_semantic)


def _rows(buffer: Any, eights: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    """A view of an `allocate_rows` buffer that starts at row `8 * eights`."""
    shape, elements = list(map(unwrap, shape)), buffer.shape[1]
    if _STRIDES_BY_LAYOUT:
        offset = _semantic.mul(_semantic.to_tensor(eights), elements, False)
        index = gl.inline_asm_elementwise(_ELEMENT_OFFSET, "=r,r", [offset], gl.int32, True, 1, _semantic=_semantic)
        return _reinterpret(buffer, [1, *shape], layout, _semantic).index(index, _semantic=_semantic)
    views = _MOST_VIEWED_ROWS // _SWIZZLE_ROWS * elements // math.prod(shape)
    start = buffer.index(eights, _semantic=_semantic)
    return _reinterpret(start, [views, *shape], layout, _semantic).index(0, _semantic=_semantic)


def _reinterpret(buffer: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    """The same bytes in another shape and layout."""
    return _semantic.memdesc_reinterpret(buffer, buffer.dtype, list(map(unwrap, shape)), unwrap(layout))


@contextlib.contextmanager
def element_offsets() -> Iterator[None]:
    """While Triton lowers to LLVM, keeps it from multiplying the marked indices by their views' sizes."""
    translate = llvm.to_module

    def to_module(module: Any, context: Any) -> Any:
        operations: list[Any] = []
        module.walk(operations.append)
        marks = [own for own in operations if own.get_str_attr("asm_string") == _ELEMENT_OFFSET]
        offsets = {mark.get_result(0).id(): mark.get_operand(0) for mark in marks}
        for operation in operations:
            if operation.get_name() == "llvm.mul" and operation.get_operand(0).id() in offsets:
                operation.get_result(0).replace_all_uses_with(offsets[operation.get_operand(0).id()])
        return translate(module, context)

    with mock.patch.object(llvm, "to_module", to_module if _STRIDES_BY_LAYOUT else translate):
        yield


def _module(name: str, members: dict[str, Any]) -> types.ModuleType:
    """Triton lets a kernel use a global name only if it is a module's."""
    module = types.ModuleType(name)
    vars(module).update(members)
    return module


def _renamed(module: types.ModuleType, name: str, old_name: str) -> types.ModuleType:
    return _module(module.__name__, {name: getattr(module, old_name, None)} | vars(module))


_VIEWS = {"allocate_rows": _allocate_rows, "rows": _rows, "reinterpret": _reinterpret}
NAMES = {
    "jit": gluon.jit,
    "gl": _renamed(gl, "barrier", "thread_barrier"),
    "ampere": ampere,
    "hopper": hopper,
    "mbarrier": hopper.mbarrier,
    "tma": _renamed(hopper.tma, "async_load", "async_copy_global_to_shared"),
    "async_copy": _renamed(hopper.async_copy, "async_load", "async_copy_global_to_shared"),
    "smem": _module("smem", {name: builtin(function) for name, function in _VIEWS.items()}),
}
