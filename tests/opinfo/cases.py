"""Calls from torch's own OpInfo database, and the judging of engines for them against eager."""

import collections
import enum
import itertools
import math
import random
import warnings
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import tensorkiln as tk

OPERATORS = {operator.full_name: operator for operator in op_db}
UNDEFINED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
"""Their results are whatever was in memory."""

_FINITE_ONLY = {"byte", "char", "short", "int", "long", "unique"}
"""C++ defines neither a cast of an infinity or a NaN, nor a sort of rows with a NaN."""
_POWERS = {"pow", "__rpow__", "ldexp"}

_MOST_ELEMENTS = 20_000
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_MAGNITUDES = (0.0, 1e-8, 1e-3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 9.1, 30.0, 120.0, 1e4, math.inf)
_FLOATS = (*_MAGNITUDES, *(-size for size in _MAGNITUDES), math.nan)
_INTEGERS = (-100, -7, -2, -1, 0, 1, 2, 3, 7, 100, 2**24 + 1, -(2**30) - 1)


class Outcome(enum.Enum):
    MATCHED = "match eager"
    REFUSED = "are refused"
    WRONG = "are wrong"
    CRASHED = "crash"


@dataclass(eq=False)
class Case:
    name: str
    function: object
    arguments: object
    """The positional and the keyword ones."""
    is_elementwise: bool = False

    @property
    def tensors(self):
        return [leaf for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, torch.Tensor)]

    def __call__(self, tensors):
        given = iter(tensors)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(given), self.arguments)
        return pytree.tree_leaves(self.function(*args, **kwargs))

    def __str__(self):
        shown = pytree.tree_map_only(torch.Tensor, lambda own: f"{own.dtype}{list(own.shape)}"[6:], self.arguments)
        return f"{self.name}{shown}".replace("'", "")


def _kind(case):
    """Calls of one kind differ only in their sizes and in the values of their numbers."""

    def kind(leaf):
        if isinstance(leaf, torch.Tensor):
            return min(leaf.ndim, 2), leaf.numel() == 0, leaf.dtype
        return (type(leaf), leaf > 0, leaf < 0, leaf == 1) if type(leaf) in (int, float) else str(leaf)

    return {(pytree.keystr(path), kind(leaf)) for path, leaf in pytree.tree_flatten_with_path(case.arguments)[0]}


def _grid(operator, dtype):
    """Every edge value, or every pair of them."""
    values = torch.tensor(_FLOATS if dtype.is_floating_point else _INTEGERS).to(dtype)
    if operator.name in _FINITE_ONLY:
        values = values[values.isfinite()]
    if operator.name in _POWERS and not dtype.is_floating_point:
        values = values[values.long().abs() < 100]  # The rest overflow.
    columns = [values] if isinstance(operator, UnaryUfuncInfo) else torch.cartesian_prod(values, values).unbind(1)
    if (
        len(columns) == 2
        and not dtype.is_floating_point
        and _eager(Case("", operator.op, (columns, {})), columns) is None
    ):
        columns = [own[(columns[0] != 0) & (columns[1] != 0)] for own in columns]  # It divides.
    kwargs = operator.sample_kwargs("cpu", dtype, values)[0]
    return Case(operator.full_name, operator.op, (tuple(own.clone() for own in columns), kwargs), is_elementwise=True)


def _eager(case, tensors):
    """None if torch refuses the call, or it gives something else than tensors."""
    try:
        results = case([tensor.clone() for tensor in tensors])
    except Exception:
        return None
    return results if results and all(isinstance(result, torch.Tensor) for result in results) else None


def cases_of(name, dtype, most, seed=0):
    """At most that many samples, picked so that they cover the most kinds of argument, and any grid of edge values."""
    operator = OPERATORS[name]
    if dtype not in operator.supported_dtypes("cpu") or name in UNDEFINED or not most:
        return []
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        pool = [
            Case(name, operator.op, ((sample.input, *sample.args), sample.kwargs))
            for sample in operator.sample_inputs("cpu", dtype, set_seed=False)
        ]
        pool = [case for case in pool if all(tensor.layout is torch.strided for tensor in case.tensors)]
        pool = [case for case in pool if sum(map(torch.numel, case.tensors)) <= _MOST_ELEMENTS]
        random.Random(seed).shuffle(pool)
        kinds, seen = {case: _kind(case) for case in pool}, set()
        chosen = [_grid(operator, dtype)] if isinstance(operator, UnaryUfuncInfo | BinaryUfuncInfo) else []
        chosen = [case for case in chosen if _eager(case, case.tensors)]
        while kinds and len(chosen) < most:
            case = max(kinds, key=lambda own: (len(kinds[own] - seen), all(map(torch.numel, own.tensors))))
            if _eager(case, case.tensors):
                chosen.append(case)
                seen |= kinds[case]
            del kinds[case]
    return chosen


class _Batch(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, *tensors):
        given = iter(tensors)
        return [case([next(given) for _ in case.tensors]) for case in self.cases]


def _with_ties(tensor):
    return (tensor / 3).round() if tensor.is_floating_point() else tensor


def _with_nan(tensor):
    return _with_one(tensor, math.nan)


def _with_infinity(tensor):
    return _with_one(tensor, -math.inf)


def _with_one(tensor, number):
    if not tensor.is_floating_point() or tensor.numel() < 2:
        return tensor
    return tensor.flatten().index_fill(0, torch.tensor(tensor.numel() // 2), number).view(tensor.shape)


def _larger(tensor):
    return tensor * 16 if tensor.is_floating_point() else tensor


def _difference(got, wanted, exact, is_elementwise):
    """None if it is as near to eager's result, or to eager's in float64, as rounding explains."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{list(got.shape)} for {wanted.dtype}{list(wanted.shape)}"
    same = got == wanted
    if wanted.is_floating_point() and wanted.numel():
        relative = _TOLERANCES[wanted.dtype]
        got, wanted = got.double(), wanted.double()
        exact = exact.double() if exact.shape == wanted.shape else wanted
        typical = 1e-30 if is_elementwise else max(wanted.nan_to_num(0, 0, 0).abs().max().item(), 1e-2)
        eagers_error = (wanted - exact).abs().nan_to_num(0, 0, 0)
        if not is_elementwise:  # Whether infinities meet in a sum depends on its order.
            same |= got.isinf() & wanted.isnan()
        for reference in (wanted, exact):
            same |= (got == reference) | (got.isnan() & reference.isnan())
            allowed = relative * (reference.abs() + typical) + 4 * eagers_error
            same |= (got - reference).abs() <= allowed.nan_to_num(0, 0, 0)
    if same.all():
        return None
    places = (~same).flatten().nonzero()[:4, 0]
    return f"{got.flatten()[places].tolist()} for {wanted.flatten()[places].tolist()} at {places.tolist()}"


def _as_tensor(array):
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16").copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def _built(cases, tensors):
    engine = tk.build(_Batch(cases), example_inputs=tuple(tensors), device="cpu", optimization_level=0)
    names = [port.name for port in engine.inputs]
    return lambda own: list(map(_as_tensor, engine.run(dict(zip(names, own, strict=True))).values()))


def _changed(case, tensors, change):
    if case.is_elementwise or (case.name in _FINITE_ONLY and change in (_with_nan, _with_infinity)):
        return tensors
    changed = list(map(change, tensors))
    if "grid_sample" in case.name and change in (_with_nan, _with_infinity):
        changed[1] = tensors[1]  # torch's own kernels disagree about where such a point is.
    return changed if _eager(case, changed) else tensors


def _compare(cases):
    """The engine also runs on data with a NaN, an infinity, larger values and ties, where eager takes those."""
    examples = [
        [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in own.tensors] for own in cases
    ]
    run = _built(cases, list(itertools.chain(*examples)))
    outcomes = dict.fromkeys(cases, (Outcome.MATCHED, ""))
    for change in (_with_nan, _with_infinity, _larger, _with_ties, torch.clone):
        inputs = [_changed(case, own, change) for case, own in zip(cases, examples, strict=True)]
        results = iter(run(list(itertools.chain(*inputs))))
        for case, own in zip(cases, inputs, strict=True):
            wanted = _eager(case, own)
            exact = _eager(case, [item.double() if item.is_floating_point() else item for item in own]) or wanted
            for place, pair in enumerate(zip(wanted, exact, strict=True)):
                got = next(results)
                if case.name == "topk" and place == 1 and own[0].unique().numel() < own[0].numel():
                    continue  # torch does not say which of equal elements it takes.
                if difference := _difference(got, *pair, case.is_elementwise):
                    outcomes[case] = Outcome.WRONG, f"{change.__name__} data, result {place}: {difference}"
    return outcomes


@torch.no_grad()
def judge(cases):
    """By case, its outcome and a line about it. They share one engine, unless some have none."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _compare(cases) if cases else {}
    except Exception as error:
        failure = Outcome.REFUSED if isinstance(error, tk.ModelError) else Outcome.CRASHED, " ".join(str(error).split())
    # Which operators a call uses is all that decides these.
    is_general = any(words in failure[1] for words in ("No ONNX function found", "random numbers", "complex"))
    for key in (lambda case: case.name, _operators_of) if is_general else (lambda case: case.name, _types_of, id):
        groups = collections.defaultdict(list)
        for case in cases:
            groups[key(case)].append(case)
        if len(groups) > 1:
            return {case: outcome for group in groups.values() for case, outcome in judge(group).items()}
    return dict.fromkeys(cases, failure)


def _types_of(case):
    return next((tensor.dtype for tensor in case.tensors), None)


def _operators_of(case):
    used = set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            used.add(func)
            return func(*args, **kwargs or {})

    with Recording():
        _eager(case, case.tensors)
    return frozenset(used)
