"""ATen operators in terms of others, where the ONNX exporter's own way gives other values than eager.

A function that returns NotImplemented leaves that call to its translation.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table as torchs
from torch._prims_common import get_computation_dtype

Decomposition = TypeVar("Decomposition", bound=Callable[..., Any])

aten = torch.ops.aten

TABLE: dict[Any, Callable[..., Any]] = {}

MISTRANSLATED: tuple[Any, ...] = (
    aten.allclose.default,  # It ignores equal_nan.
    aten.cross_entropy_loss.default,  # It ignores label_smoothing.
    aten.heaviside.default,
    aten.isclose.default,
    aten.isfinite.default,
    aten.log_sigmoid.default,  # This and the next two overflow.
    aten.logaddexp.default,
    aten.logaddexp2.default,
    aten.log_softmax.int,  # This and the next cast afterwards, not before.
    aten.softmax.int,
    aten.nll_loss.default,
    aten.nll_loss_forward.default,
    aten.sinc.default,
    aten.special_erfc.default,
    aten.special_sinc.default,
    aten.sym_storage_offset.default,  # It is always 0.
    aten.xlogy.Scalar_Other,
    aten.xlogy.Scalar_Self,
    aten.xlogy.Tensor,
)
"""Their translations are dropped, so that torch decomposes them."""


def decomposes(*operators: Any) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        TABLE.update(dict.fromkeys(operators, function))
        return function

    return register


def _result_type(*tensors: Tensor) -> torch.dtype:
    """Of a function whose results are floats."""
    dtype = torch.result_type(tensors[0], tensors[-1])
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _wide(data: Tensor) -> Tensor:
    return data.to(get_computation_dtype(_result_type(data)))


@decomposes(aten.sign.default)
def sign(data: Tensor) -> Any:
    """That of NaN is 0."""
    return (data > 0).to(data.dtype) - (data < 0).to(data.dtype) if data.is_floating_point() else NotImplemented


@decomposes(aten.angle.default)
def angle(data: Tensor) -> Any:
    if data.is_complex():
        return NotImplemented
    real = data.to(_result_type(data))
    return torch.where(real.isnan(), real, (real < 0).to(real.dtype) * math.pi)


@decomposes(aten.atan2.default)
def atan2(rise: Tensor, run: Tensor) -> Tensor:
    dtype = _result_type(rise, run)
    rise, run = _wide(rise.to(dtype)), _wide(run.to(dtype))
    slope = torch.where(rise.abs() == run.abs(), (rise != 0).to(rise.dtype), (rise / run).abs())
    turn = torch.where(run.signbit(), math.pi - slope.atan(), slope.atan())
    return torch.where(rise.signbit(), -turn, turn).to(dtype)


@decomposes(aten.square.default)
def square(data: Tensor) -> Tensor:
    return data.long() if data.dtype is torch.bool else data.pow(2)


@decomposes(aten.round.decimals)
def round_to_decimals(data: Tensor, *, decimals: int) -> Tensor:
    wide, unit = _wide(data), 10.0 ** abs(decimals)
    return ((wide / unit).round() * unit if decimals < 0 else (wide * unit).round() / unit).to(data.dtype)


def _erfcx_polynomial(degree: int) -> list[float]:
    """log(erfcx(x) / t) in powers of 2t - 1, where t = 2 / (2 + x) maps x >= 0 to (0, 1]. The highest is first."""

    def smooth(point: Any) -> Any:
        fraction = torch.from_numpy((point + 1) / 2)
        return (torch.special.erfcx(2 / fraction - 2) / fraction).log().numpy()

    series = np.polynomial.chebyshev.chebinterpolate(smooth, degree)
    return [float(term) for term in np.polynomial.chebyshev.cheb2poly(series)[::-1]]


_ERFCX_POLYNOMIALS = {torch.float32: _erfcx_polynomial(11), torch.float64: _erfcx_polynomial(25)}


def _erfcx_of_magnitude(wide: Tensor) -> Tensor:
    fraction = 2 / (2 + wide.abs())
    point, terms = 2 * fraction - 1, _ERFCX_POLYNOMIALS[wide.dtype]
    total = point * terms[0]
    for term in terms[1:-1]:
        total = (total + term) * point
    return fraction * (total + terms[-1]).exp()


@decomposes(aten.erfc.default)
def erfc(data: Tensor) -> Tensor:
    """`1 - erf(x)` has no digits left from about 4 on."""
    wide = _wide(data)
    tail = _erfcx_of_magnitude(wide) * (-wide * wide).exp()
    return torch.where(wide < 0, 2 - tail, tail).to(_result_type(data))


@decomposes(aten.special_erfcx.default)
def erfcx(data: Tensor) -> Tensor:
    wide = _wide(data)
    tail = _erfcx_of_magnitude(wide)
    return torch.where(wide < 0, 2 * (wide * wide).exp() - tail, tail).to(_result_type(data))


@decomposes(aten._to_copy.default)
def to_short_integers(data: Tensor, **how: Any) -> Any:
    """A float that is out of range wraps, where a cast in an engine would saturate."""
    if data.is_floating_point() and how.get("dtype") in (torch.uint8, torch.int8, torch.int16):
        return aten._to_copy(data.int(), **how)
    return NotImplemented


@decomposes(aten.logcumsumexp.default)
def logcumsumexp(data: Tensor, dim: int) -> Tensor:
    """Shifting by the largest of the whole row would lose the terms before it."""
    if not data.ndim:
        return data.clone()
    rows, length = _wide(data).transpose(dim, -1), data.shape[dim]
    if isinstance(length, int):
        for shift in (1 << step for step in range((length - 1).bit_length())):
            rows = torch.logaddexp(rows, aten.constant_pad_nd(rows[..., :-shift], [shift, 0], -math.inf))
    else:
        places = torch.arange(length, device=data.device)
        rows = torch.where(places <= places[:, None], rows.unsqueeze(-2), -math.inf).logsumexp(-1)
    return rows.transpose(dim, -1).to(data.dtype).contiguous()


@decomposes(aten.linalg_vector_norm.default)
def vector_norm(
    data: Tensor, order: float = 2, dim: Sequence[int] | None = None, keepdim: bool = False, **how: Any
) -> Any:
    """With no dimensions given, keepdim would be ignored."""
    if dim or not keepdim or not data.ndim:
        return NotImplemented
    return aten.linalg_vector_norm(data, order, list(range(data.ndim)), keepdim, **how)


def _reduce_after_casting(operator: Any, data: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    dtype = dtype or (data.dtype if data.is_floating_point() or data.is_complex() else torch.int64)
    return NotImplemented if dtype is data.dtype else operator(data.to(dtype), *args)


def _without_ignored_term(operator: Any, term: Tensor, *factors: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    """With a beta of 0, not even a NaN in it counts."""
    if beta != 0:
        return NotImplemented
    return operator(term.new_zeros(()), *factors, beta=1, alpha=alpha)


def _average_pool(
    operator: Any,
    rank: int,
    data: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """With zeros around it for every window to be whole, a mean is a known multiple of the sum."""
    if not data.is_floating_point():
        means = operator(data.double(), kernel, stride, padding, ceil_mode, count_include_pad, divisor_override)
        # The nudge keeps a whole mean from being truncated to one less.
        return (means * (1 + 2.0**-46)).to(data.dtype)
    if divisor_override is None:
        return NotImplemented
    counts = operator(data, kernel, stride, padding, ceil_mode).shape[-rank:]
    kernel, stride, padding = (list(own) * (rank // len(own)) for own in (kernel, stride or kernel, padding))
    pads: list[int] = []
    for size, count, width, step, before in zip(data.shape[-rank:], counts, kernel, stride, padding, strict=True):
        pads[:0] = before, (count - 1) * step + width - size - before
    return operator(aten.constant_pad_nd(data, pads), kernel, stride) * (math.prod(kernel) / divisor_override)


@decomposes(aten.scatter_reduce.two)
def scatter_reduce(
    data: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if include_self and reduce != "mean":
        return NotImplemented
    if not data.ndim:
        flat = [tensor.reshape(-1) for tensor in (data, index, source)]
        return scatter_reduce(flat[0], 0, flat[1], flat[2], reduce, include_self=include_self).reshape(())
    if data.dtype is torch.bool:
        return scatter_reduce(data.int(), dim, index, source.int(), reduce, include_self=include_self).bool()
    if not include_self:
        limits = None if data.is_floating_point() else torch.iinfo(data.dtype)
        least, most = (limits.min, limits.max) if limits else (-math.inf, math.inf)
        data = data.scatter(dim, index, {"prod": 1, "amax": least, "amin": most}.get(reduce, 0))
    if reduce != "mean":
        return data.scatter_reduce(dim, index, source, reduce)
    counts = torch.full_like(data, int(include_self), dtype=torch.int32)
    counts = counts.scatter_add(dim, index, torch.ones_like(index, dtype=torch.int32)).clamp(min=1)
    totals = data.scatter_add(dim, index, source)
    return totals.div(counts, rounding_mode=None if data.is_floating_point() else "floor").to(data.dtype)


@decomposes(aten.copy.default)
def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """The source would not be broadcast."""
    is_whole = source.ndim == target.ndim and all(map(_is_known_equal, source.shape, target.shape))
    return NotImplemented if is_whole else aten.copy(target, source.expand(target.shape), non_blocking)


def _is_known_equal(left: Any, right: Any) -> bool:
    return torch.fx.experimental.symbolic_shapes.statically_known_true(left == right)


@decomposes(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(data: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Its translation multiplies by a mask, which lets in every infinity of the row."""
    matrices = data.movedim((dim1, dim2), (-2, -1))
    matrices = matrices[..., offset:] if offset >= 0 else matrices[..., -offset:, :]
    rows, columns = matrices.shape[-2:]
    length = torch.sym_min(rows, columns)  # type: ignore[no-untyped-call]
    return matrices.flatten(-2)[..., : length * columns : columns + 1]


@decomposes(torch.ops.prims.scalar_tensor.default)
def scalar_tensor(number: Any, **how: Any) -> Any:
    """torch's own decompositions use this, and it has no translation."""
    return aten.scalar_tensor(number, **how)


@decomposes(torch.ops.prims.view_of.default)
def view_of(data: Tensor) -> Any:
    """Likewise."""
    return aten.alias(data)


@decomposes(aten.linspace.Scalar_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Tensor_Tensor)
def linspace_between_tensors(*args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError("torch's decomposition of linspace between tensors differs from eager")


@decomposes(aten.squeeze.dim)
def squeeze(data: Tensor, dim: int) -> Any:
    """ONNX's Squeeze must remove a dimension."""
    return NotImplemented if data.ndim and data.shape[dim] == 1 else aten.alias(data)


@decomposes(aten.sort.stable)
def stable_sort(data: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """An engine's sort is always stable."""
    return aten.sort.default(data, dim, descending)


@decomposes(aten.hamming_window.default, aten.hamming_window.periodic)
@decomposes(aten.hamming_window.periodic_alpha, aten.hamming_window.periodic_alpha_beta)
def hamming_window(length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **how: Any) -> Tensor:
    """ONNX's has the coefficients 25/46 and 21/46."""
    dtype, device = how.get("dtype") or torch.get_default_dtype(), how.get("device")
    if length == 1:
        return torch.ones(1, dtype=dtype, device=device)
    turns = torch.arange(length, device=device).double() / (length if periodic else length - 1)
    return (alpha - beta * (2 * math.pi * turns).cos()).to(dtype)


@decomposes(aten.hann_window.default, aten.hann_window.periodic)
def hann_window(length: int, periodic: bool = True, **how: Any) -> Tensor:
    return hamming_window(length, periodic, 0.5, 0.5, **how)


def _after_promotion(operator: Any, tensors: Sequence[Tensor], *args: Any, **how: Any) -> Any:
    dtypes = dict.fromkeys(tensor.dtype for tensor in tensors)
    dtype = functools.reduce(torch.promote_types, dtypes)
    return operator([tensor.to(dtype) for tensor in tensors], *args, **how) if len(dtypes) > 1 else NotImplemented


def _without_negative_indices(operator: Any, data: Tensor, dim: int, index: Tensor, *args: Any, **how: Any) -> Any:
    """torch decomposes these into an operator that would count them from the end."""
    return torchs[operator](data, dim, torch.where(index < 0, torch.iinfo(torch.int32).max, index), *args, **how)


def _within_each_plane(operator: Any, data: Tensor, index: Tensor, size: list[int], *args: Any) -> Any:
    """torch decomposes these into one scatter over all planes, where a bad index would land in another image."""
    aten._assert_async.msg(((index >= 0) & (index < math.prod(size))).all(), "max_unpool: an index is out of range")
    return torchs[operator](data, index, size, *args)


@decomposes(aten.index_copy.default)
def index_copy(data: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """As one scatter, which an engine can do in place. torch's own goes through transposes of all of `data`."""
    if 0 in (data.ndim, source.ndim):
        return _without_negative_indices(aten.index_copy.default, data, dim, index, source)  # type: ignore[no-any-return]
    places = index.view([-1 if axis == dim % data.ndim else 1 for axis in range(data.ndim)])
    return data.scatter(dim, places.expand(source.shape), source)


@decomposes(aten.one_hot.default)
def one_hot(classes: Tensor, count: int = -1) -> Tensor:
    if count == -1:
        raise NotImplementedError("one_hot needs num_classes, or its shape depends on data")
    aten._assert_async.msg(((classes >= 0) & (classes < count)).all(), "one_hot: a class is outside [0, num_classes)")
    return (classes.unsqueeze(-1) == torch.arange(count, device=classes.device)).long()


for _function, _operators in (
    (_reduce_after_casting, (aten.mean.dim, aten.prod.dim_int)),
    (_without_ignored_term, (aten.addmm.default, aten.addmv.default, aten.addbmm.default, aten.baddbmm.default)),
    (_after_promotion, (aten.cat.default, aten.concat.default, aten.concatenate.default, aten.stack.default)),
    (_without_negative_indices, (aten.index_add.default,)),
    (_within_each_plane, (aten.max_unpool2d.default, aten.max_unpool3d.default)),
):
    TABLE |= {operator: functools.partial(_function, operator) for operator in _operators}
for _rank, _pool in ((2, aten.avg_pool2d.default), (3, aten.avg_pool3d.default)):
    TABLE[_pool] = functools.partial(_average_pool, _pool, _rank)
