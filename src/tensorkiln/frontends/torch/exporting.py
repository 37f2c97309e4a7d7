"""From a function of tensors to an ONNX file, through torch's own exporters."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import logging
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import torch
from torch.export import Dim, ExportedProgram
from torch.export import _patches as patches
from torch.export.graph_signature import OutputKind

from tensorkiln import extras
from tensorkiln.constants import tracing
from tensorkiln.dtypes import Array
from tensorkiln.errors import BuildError, ModelError
from tensorkiln.frontends.onnx import import_model
from tensorkiln.frontends.torch import tf32
from tensorkiln.network.network import Network

REWRITE_ADVICE = "Rewrite or leave out that part."

_NOISY_LOGGERS = (
    "torch.fx.experimental.symbolic_shapes",
    "torch.onnx",
    "torch.export",
    "torch._export",
    "onnxscript",
    "onnx_ir",
)
_ON_DATA = "data-dependent expression"
_ADVICE = {
    "_transformer_encoder_layer_fwd": "Call torch.backends.mha.set_fastpath_enabled(False) first.",
    "_native_multi_head_attention": "Call torch.backends.mha.set_fastpath_enabled(False) first.",
    _ON_DATA: (
        "The Python code there depends on a tensor's values. Branch with torch.cond or torch.where, or use "
        'torch.compile(module, backend="tensorkiln"), which leaves such code to torch.'
    ),
    "returns only tensors": "Leave it out of the result, as use_cache=False does for a transformer's cache.",
}
_TOOLS = ("torch", "sympy", "onnx", "onnx_ir", "onnxscript", "tensorkiln")
_NO_CONVERSION = "torch.onnx can't convert it"
_TERMINAL_COLOURS = re.compile(r"\x1b\[[\d;]*m")


class FixedSizeError(ModelError):
    """A trace holds for only one value of a size that must vary."""


class TraceError(ModelError):
    """The model's code raised an error as it was traced."""

    @property
    def needs_values(self) -> bool:
        """Whether Python asked for a tensor's contents, which a trace does not have."""
        return _ON_DATA in str(self)


class _Flat(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, function: Callable[..., Sequence[torch.Tensor]]) -> None:
        super().__init__()
        self.module, self.function, self.training = module, function, False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.function(*tensors))


class Exported(NamedTuple):
    model: onnx.ModelProto
    """Its initializers have no data."""
    weights: Mapping[str, Array]
    aliases: Mapping[str, str]
    """For each key of the state dict, the name of its weight, which is another's if they are tied."""

    def network(self) -> Network:
        network = import_model(self.model, None, self.weights)
        used = {weight.name for weight in network.weights}
        aliases = {key: name if name in used else None for key, name in self.aliases.items() if key not in used}
        return dataclasses.replace(network, weight_aliases=aliases)


def trace(
    module: torch.nn.Module,
    function: Callable[..., Sequence[torch.Tensor]],
    examples: Sequence[torch.Tensor],
    dynamic_axes: Sequence[Collection[int]],
    *,
    strict: bool = False,
) -> ExportedProgram:
    """`module` holds the weights that `function` uses. An axis may come out fixed, if the function needs it to be.

    With `strict`, Dynamo reads the bytecode. It is slower and knows less Python, but sees through int() and len().
    """
    # A tensor that is given twice would be traced as one input.
    copies = tuple(tensor.detach().clone() for tensor in examples)
    shapes = (tuple(dict.fromkeys(axes, Dim.AUTO) for axes in dynamic_axes),) if any(dynamic_axes) else None
    with in_torch("torch.export can't trace it", kind=TraceError):
        return torch.export.export(_Flat(module, function), copies, dynamic_shapes=shapes, strict=strict)


def traced_shapes(program: ExportedProgram) -> list[tuple[Any, ...]]:
    """Each input tensor's shape, in whole numbers and SymPy expressions."""
    names = program.graph_signature.user_inputs
    nodes = [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    return [
        tuple(map(expression, node.meta["val"].shape))
        for node in nodes
        if isinstance(node.meta.get("val"), torch.Tensor)
    ]


def expression(size: Any) -> Any:
    """A traced size as a whole number if it has only one value, and else as a SymPy expression."""
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr


def operator_nodes(program: ExportedProgram) -> Iterator[torch.fx.Node]:
    """Those in branches and loops too."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (node for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload))


def check_strides(nodes: Iterable[torch.fx.Node]) -> None:
    """The ONNX exporter takes a tensor's memory to be its elements in row-major order."""
    for node in nodes:
        if node.op in ("call_function", "call_method") and "as_strided" in str(node.target):
            notes = node.all_input_nodes[0].meta
            source = notes["example_value" if "example_value" in notes else "val"]
            if not source.is_contiguous() or source.untyped_storage().nbytes() != source.numel() * source.itemsize:
                raise ModelError(
                    "It calls as_strided on a tensor that is permuted or part of another, but an engine lays out "
                    "its own memory. Call it on a clone(memory_format=torch.contiguous_format)."
                )


def _check_effects(program: ExportedProgram, inputs: Sequence[str]) -> None:
    """The ONNX exporter would drop a change to an input without a word."""
    signature = program.graph_signature
    names = dict(zip(signature.user_inputs, inputs, strict=True))
    for spec in signature.output_specs:
        if spec.kind is OutputKind.USER_INPUT_MUTATION:
            raise ModelError(f"It changes its input {names[spec.target]!r} in place. Change a clone() instead.")
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            raise ModelError(
                f"It changes its own {str(spec.target).removeprefix('module.')!r} as it runs. "
                "Call eval() on the module, or pass its state in and out as tensors."
            )
    if not signature.user_outputs:
        raise ModelError("It returns no tensor that it computes, so there is nothing to build.")


def _check_dynamic(program: ExportedProgram, inputs: Mapping[str, Collection[int]]) -> None:
    for (name, axes), shape in zip(inputs.items(), traced_shapes(program), strict=True):
        if fixed := [axis for axis in axes if isinstance(shape[axis], int)]:
            raise FixedSizeError(
                f"Axis {fixed[0]} of {name!r} can't vary, as torch's exporter fixes it at {shape[fixed[0]]}. Let "
                "every input that shares this size vary, and keep it out of Python's int(), len() and range()."
            )


def _check_real(program: ExportedProgram) -> None:
    """The ONNX exporter would give a complex tensor another dimension, for its two parts."""
    for node in program.graph.nodes:
        if isinstance(value := node.meta.get("val"), torch.Tensor) and value.is_complex():
            is_port = node.op == "placeholder" and node.name in program.graph_signature.user_inputs
            if is_port or any(user.op == "output" for user in node.users):
                raise ModelError("It takes or returns a complex tensor. Use torch.view_as_real on it.")


def _check_losses(program: ExportedProgram) -> None:
    """Tracing has already decomposed these, and then a NaN counts where eager leaves it out."""
    for node in operator_nodes(program):
        if found := re.search("multi(label)?_margin_loss", str(node.meta.get("torch_fn"))):
            raise ModelError(f"torch traces {found[0]} as something that differs from eager. Compute it outside.")


def _arguments(node: torch.fx.Node) -> dict[str, Any]:
    operator: Any = node.target
    given = {item.name: item.default_value for item in operator._schema.arguments}
    return given | dict(zip(given, node.args, strict=False)) | node.kwargs


def _check_statistics(program: ExportedProgram) -> None:
    """A norm's schema does not say that it writes to them, so the change would be dropped."""
    for given in map(_arguments, operator_nodes(program)):
        if given.get("running_mean") is not None and (given.get("training") or given.get("use_input_stats")):
            raise ModelError("It changes a norm's running statistics as it runs. Call eval() on the module.")


def _check_deterministic(program: ExportedProgram) -> None:
    for node in operator_nodes(program):
        operator: Any = node.target
        if torch.Tag.nondeterministic_seeded in operator.tags:
            given = _arguments(node)
            is_dropout = "dropout" in str(operator)
            rate = given.get("p") if is_dropout else given.get("dropout_p", given.get("dropout"))
            if rate != 0 and given.get("train", given.get("training")) is not False:
                raise ModelError(
                    f"It draws random numbers in {operator}, and an engine can't use torch's generator. "
                    "Call eval() on the module, or pass the numbers in."
                )


@contextlib.contextmanager
def onnx_file(
    program: ExportedProgram, inputs: Mapping[str, Collection[int]], outputs: Sequence[str]
) -> Iterator[tuple[Path, ExportedProgram]]:
    """A temporary file, and the program in the operators that went into it. `inputs` has the axes that must vary.

    The weights are beside the file, so that they may pass protobuf's 2 GB.
    """
    exported, program = _converted(program, inputs, outputs)
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
        path = Path(folder, "model.onnx")
        with in_torch(_NO_CONVERSION):
            exported.save(path, external_data=True)
        yield path, program


def in_memory(
    program: ExportedProgram, inputs: Mapping[str, Collection[int]], outputs: Sequence[str]
) -> tuple[Exported, ExportedProgram]:
    """With no file between, so that it shares the program's weights; and the program in the operators that it has."""
    from onnxscript import ir

    exported, converted = _converted(program, inputs, outputs)
    stored = {
        name: (own.untyped_storage()._cdata, own.storage_offset(), own.shape, own.stride(), own.dtype)
        for name, own in program.state_dict.items()
    }
    firsts: dict[object, str] = {place: name for name, place in reversed(stored.items())}
    weights, found = {}, dict[object, Array]()
    for name, value in exported.model.graph.initializers.items():
        tensor: Any = value.const_value
        if (place := stored.get(name, name)) not in found:
            found[place] = tracing.named(_own_name(firsts.get(place, name)), tensor.numpy)
        weights[name] = found[place]
        value.const_value = ir.ExternalTensor("", 0, 0, tensor.dtype, shape=tensor.shape, name=name)
    aliases = {_own_name(name): _own_name(firsts[place]) for name, place in stored.items()}
    return Exported(ir.to_proto(exported.model), weights, aliases), converted


def _own_name(name: str) -> str:
    """Without `_Flat`'s part."""
    return name.removeprefix("module.")


def network_of(program: ExportedProgram, inputs: Mapping[str, Collection[int]], outputs: Sequence[str]) -> Network:
    """Its layers are named after their modules."""
    exported, _ = in_memory(program, inputs, outputs)
    for node in exported.model.graph.node:
        notes = {entry.key: entry.value for entry in node.metadata_props}
        if len(scopes := ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))) > 3:
            node.name = f"{_own_name(scopes[-2])}/{node.op_type}"
    return exported.network()


def _converted(
    program: ExportedProgram, inputs: Mapping[str, Collection[int]], outputs: Sequence[str]
) -> tuple[torch.onnx.ONNXProgram, ExportedProgram]:
    extras.require("onnxscript", extra="torch", purpose="Exporting from PyTorch", kind=BuildError)
    from tensorkiln.frontends.torch import converting

    _check_real(program)
    _check_losses(program)
    _check_deterministic(program)
    check_strides(operator_nodes(program))
    _check_dynamic(program, inputs)
    with in_torch("torch.export can't trace it"):
        traced, program = program, converting.decompose(program)
    _check_effects(program, list(inputs))
    _check_statistics(traced)
    check_strides(operator_nodes(program))
    with in_torch(_NO_CONVERSION):
        exported = converting.translate(program)
        _name_ports(exported.model.graph, list(inputs), outputs)
    _check_dynamic(program, inputs)
    return exported, program


def _name_ports(graph: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """The exporter names tensors after their operators, so a port's name, such as "softmax", may be taken."""
    from onnxscript import ir

    wanted = {*inputs, *outputs}
    for node in ir.traversal.RecursiveGraphIterator(graph):
        for value in node.outputs:
            if value.name in wanted:
                value.name = f"{value.name}:0"
    for value, name in zip(graph.inputs, inputs, strict=True):
        value.name = name
    for place, (value, name) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        port = ir.Value(name=name, type=value.type, shape=value.shape)
        graph.append(ir.node("Cast", [value], {"to": value.dtype.value}, outputs=[port], name=name))
        graph.outputs[place] = port


@contextlib.contextmanager
def in_torch(failure: str, way_out: str = REWRITE_ADVICE, *, kind: type[ModelError] = ModelError) -> Iterator[None]:
    """Without the exporters' chatter, and with the root of their errors in place of pages of advice."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _NOISY_LOGGERS)}
    try:
        # Without the patches, torch unrolls a recurrent layer to find its shapes, and so fixes its length.
        with (
            warnings.catch_warnings(),
            torch.no_grad(),
            tf32.readable_by_export(),
            patches.register_lstm_while_loop_decomposition(),
            patches.register_gru_while_loop_decomposition(),
        ):
            warnings.simplefilter("ignore")
            for logger in levels:
                logger.setLevel(logging.ERROR)
            yield
    except Exception as error:
        summary = cause_of(error)
        advice = next((text for word, text in _ADVICE.items() if word in summary), way_out)
        raise kind(f"{failure}: {summary}. {advice}") from error
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def cause_of(error: BaseException) -> str:
    """The first line of the error at its root, and where in the model that came up."""
    while error.__cause__ is not None:
        error = error.__cause__
    summary = _TERMINAL_COLOURS.sub("", str(error)).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {summary}{_in_the_model(error)}"


def _in_the_model(error: BaseException) -> str:
    """The last line of the model's own code that led to it, if there is one."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "torch").partition(".")[0]
        if package not in _TOOLS and package not in sys.stdlib_module_names:
            return f", at {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
    return ""
