"""The layers of transformers: attention, rotary embedding, KV cache update and mixture of experts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tensorkiln.trt.error_policy import Closed, pick
from tensorkiln.trt.network import enums
from tensorkiln.trt.network.enums import AttentionIOForm, CausalMaskKind, LayerType
from tensorkiln.trt.network.handles import ILayer, ITensor, handle_of
from tensorkiln.trt.network.layers import add_layer
from tensorkiln.trt.network.settings import OptionalInput, choice, dims, integer, real, switch
from tensorkiln.trt.network.state import Kind, NetworkState
from tensorkiln.trt.values import DataType

_FIRST_WEIGHTS, _FIRST_BIAS, _SCALE = 3, 6, 9


class IAttentionBoundaryLayer(ILayer):
    @property
    def attention(self) -> IAttention:
        attention: IAttention = self._layer.attention
        return attention


class IAttentionInputLayer(IAttentionBoundaryLayer):
    _kind = Kind(LayerType.ATTENTION_INPUT, "AttentionInput", 7, takes_implicit_batch=False)


class IAttentionOutputLayer(IAttentionBoundaryLayer):
    _kind = Kind(LayerType.ATTENTION_OUTPUT, "AttentionOutput")


class _Attending(IAttentionInputLayer):
    """The input layer does all the work, so it has the attention's settings."""

    norm_op = choice(enums.AttentionNormalizationOp.SOFTMAX)
    causal_kind = choice(CausalMaskKind.NONE)
    query_form = choice(AttentionIOForm.PADDED_BHND)
    key_value_form = choice(AttentionIOForm.PADDED_BHND)
    normalization_quantize_to_type = choice(DataType.FLOAT)
    mask = OptionalInput(3)
    normalization_quantize_scale = OptionalInput(4)
    query_lengths = OptionalInput(5)
    key_value_lengths = OptionalInput(6)


def _of_layer(name: str) -> Any:
    return property(lambda self: getattr(self._input, name), lambda self, given: setattr(self._input, name, given))


class IAttention(Closed):
    norm_op = _of_layer("norm_op")
    causal_kind = _of_layer("causal_kind")
    query_form = _of_layer("query_form")
    key_value_form = _of_layer("key_value_form")
    normalization_quantize_to_type = _of_layer("normalization_quantize_to_type")
    mask = _of_layer("mask")
    normalization_quantize_scale = _of_layer("normalization_quantize_scale")
    query_lengths = _of_layer("query_lengths")
    key_value_lengths = _of_layer("key_value_lengths")
    name = _of_layer("name")
    metadata = _of_layer("metadata")
    num_ranks = _of_layer("num_ranks")
    decomposable = False
    """Either way, it is one kernel where it can be."""

    def __init__(
        self,
        graph: NetworkState,
        inputs: Sequence[ITensor],
        norm_op: enums.AttentionNormalizationOp,
        causal_kind: CausalMaskKind,
    ) -> None:
        self._input = add_layer(graph, _Attending, inputs, {"norm_op": norm_op, "causal_kind": causal_kind})
        graph.attentions.append(self)
        inner = [handle_of(tensor) for tensor in self._input._layer.outputs if tensor]
        self._output = add_layer(graph, IAttentionOutputLayer, inner, {})
        self._input._layer.attention = self._output._layer.attention = self

    @property
    def causal(self) -> bool:
        return self.causal_kind is not CausalMaskKind.NONE

    @causal.setter
    def causal(self, is_causal: bool) -> None:
        self.causal_kind = CausalMaskKind.UPPER_LEFT if is_causal else CausalMaskKind.NONE

    @property
    def num_inputs(self) -> int:
        return sum(tensor is not None for tensor in self._input._layer.inputs)

    @property
    def num_outputs(self) -> int:
        return 1

    def set_input(self, index: int, tensor: ITensor) -> bool:
        self._input.set_input(pick(range(3), index, "input"), tensor)
        return self.get_input(index) is tensor

    def get_input(self, index: int) -> ITensor | None:
        return self._input.get_input(index)

    def get_output(self, index: int) -> ITensor | None:
        return self._output.get_output(index)


class IRotaryEmbeddingLayer(ILayer):
    _kind = Kind(LayerType.ROTARY_EMBEDDING, "RotaryEmbedding", 4, takes_implicit_batch=False)
    interleaved = switch()
    rotary_embedding_dim = integer()


class IKVCacheUpdateLayer(ILayer):
    _kind = Kind(LayerType.KV_CACHE_UPDATE, "KVCacheUpdate", 4, takes_implicit_batch=False)
    cache_mode = choice(enums.KVCacheMode.LINEAR)
    update_form = choice(AttentionIOForm.PADDED_BHND)
    update_lengths = OptionalInput(3)


class IMoELayer(ILayer):
    _kind = Kind(LayerType.MOE, "MoE", _SCALE + 1, takes_implicit_batch=False)
    activation_type = choice(enums.MoEActType.NONE)
    quantization_to_type = choice(DataType.FLOAT)
    quantization_block_shape = dims()
    dyn_q_output_scale_type = choice(DataType.FLOAT)
    swiglu_param_limit = real(math.inf)
    swiglu_param_alpha = real(1.0)
    swiglu_param_beta = real(0.0)

    def set_gated_weights(
        self,
        fc_gate_weights: ITensor,
        fc_up_weights: ITensor,
        fc_down_weights: ITensor,
        activation_type: enums.MoEActType,
    ) -> None:
        self.activation_type = activation_type
        for place, tensor in enumerate((fc_gate_weights, fc_up_weights, fc_down_weights), _FIRST_WEIGHTS):
            self.set_input(place, tensor)

    def set_gated_biases(self, fc_gate_biases: ITensor, fc_up_biases: ITensor, fc_down_biases: ITensor) -> None:
        for place, tensor in enumerate((fc_gate_biases, fc_up_biases, fc_down_biases), _FIRST_BIAS):
            self.set_input(place, tensor)

    def set_quantization_static(self, fc_down_activation_scale: ITensor, data_type: DataType) -> None:
        self.set_quantization_dynamic_dbl_q(fc_down_activation_scale, data_type, (), DataType.FLOAT)

    def set_quantization_dynamic_dbl_q(
        self,
        fc_down_activation_dbl_q_scale: ITensor,
        data_type: DataType,
        block_shape: Iterable[int],
        dyn_q_output_scale_type: DataType,
    ) -> None:
        self.quantization_to_type, self.quantization_block_shape = data_type, block_shape
        self.dyn_q_output_scale_type = dyn_q_output_scale_type
        self.set_input(_SCALE, fc_down_activation_dbl_q_scale)

    def set_swiglu_params(self, limit: float, alpha: float, beta: float) -> None:
        self.swiglu_param_limit, self.swiglu_param_alpha, self.swiglu_param_beta = limit, alpha, beta
