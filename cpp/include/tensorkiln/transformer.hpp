// The layers of transformers: attention, rotary embedding, KV cache update and mixture of experts.

#pragma once

#include "handles.hpp"

namespace nvinfer1 {

class IAttention : public tensorkiln::Remote {
public:
    TENSORKILN_ATTRIBUTE(const char*, Name, "name")
    TENSORKILN_ATTRIBUTE(const char*, Metadata, "metadata")
    TENSORKILN_ATTRIBUTE(AttentionNormalizationOp, NormalizationOperation, "norm_op")
    TENSORKILN_ATTRIBUTE(bool, Causal, "causal")
    TENSORKILN_ATTRIBUTE(CausalMaskKind, CausalKind, "causal_kind")
    TENSORKILN_ATTRIBUTE(bool, Decomposable, "decomposable")
    TENSORKILN_ATTRIBUTE(DataType, NormalizationQuantizeToType, "normalization_quantize_to_type")
    TENSORKILN_ATTRIBUTE(AttentionIOForm, QueryForm, "query_form")
    TENSORKILN_ATTRIBUTE(AttentionIOForm, KeyValueForm, "key_value_form")
    TENSORKILN_ATTRIBUTE(int32_t, NbRanks, "num_ranks")
    bool setMask(ITensor& tensor) noexcept { return set("mask", &tensor); }
    ITensor* getMask() const noexcept { return get<ITensor*>("mask"); }
    bool setNormalizationQuantizeScale(ITensor& tensor) noexcept {
        return set("normalization_quantize_scale", &tensor);
    }
    ITensor* getNormalizationQuantizeScale() const noexcept { return get<ITensor*>("normalization_quantize_scale"); }
    bool setQueryLengths(ITensor* tensor) noexcept { return set("query_lengths", tensor); }
    ITensor* getQueryLengths() const noexcept { return get<ITensor*>("query_lengths"); }
    bool setKeyValueLengths(ITensor* tensor) noexcept { return set("key_value_lengths", tensor); }
    ITensor* getKeyValueLengths() const noexcept { return get<ITensor*>("key_value_lengths"); }
    bool setInput(int32_t index, ITensor& input) noexcept { return call<bool>("set_input", index, &input); }
    int32_t getNbInputs() const noexcept { return get<int32_t>("num_inputs"); }
    int32_t getNbOutputs() const noexcept { return get<int32_t>("num_outputs"); }
    ITensor* getInput(int32_t index) const noexcept { return call<ITensor*>("get_input", index); }
    ITensor* getOutput(int32_t index) const noexcept { return call<ITensor*>("get_output", index); }
};

class IAttentionBoundaryLayer : public ILayer {
public:
    IAttention* getAttention() const noexcept { return get<IAttention*>("attention"); }
};

class IAttentionInputLayer : public IAttentionBoundaryLayer {};

class IAttentionOutputLayer : public IAttentionBoundaryLayer {};

class IRotaryEmbeddingLayer : public ILayer {
public:
    TENSORKILN_ATTRIBUTE(bool, Interleaved, "interleaved")
    TENSORKILN_ATTRIBUTE(int32_t, RotaryEmbeddingDim, "rotary_embedding_dim")
};

class IKVCacheUpdateLayer : public ILayer {
public:
    TENSORKILN_ATTRIBUTE(KVCacheMode, CacheMode, "cache_mode")
    TENSORKILN_ATTRIBUTE(AttentionIOForm, UpdateForm, "update_form")
    bool setUpdateLengths(ITensor* tensor) noexcept { return set("update_lengths", tensor); }
    ITensor* getUpdateLengths() const noexcept { return get<ITensor*>("update_lengths"); }
};

class IMoELayer : public ILayer {
public:
    TENSORKILN_ATTRIBUTE(MoEActType, ActivationType, "activation_type")
    TENSORKILN_ATTRIBUTE(DataType, QuantizationToType, "quantization_to_type")
    TENSORKILN_ATTRIBUTE(Dims, QuantizationBlockShape, "quantization_block_shape")
    TENSORKILN_ATTRIBUTE(DataType, DynQOutputScaleType, "dyn_q_output_scale_type")
    TENSORKILN_ATTRIBUTE(float, SwigluParamLimit, "swiglu_param_limit")
    TENSORKILN_ATTRIBUTE(float, SwigluParamAlpha, "swiglu_param_alpha")
    TENSORKILN_ATTRIBUTE(float, SwigluParamBeta, "swiglu_param_beta")
    void setGatedWeights(ITensor& gate, ITensor& up, ITensor& down, MoEActType activation) noexcept {
        call("set_gated_weights", &gate, &up, &down, activation);
    }
    void setGatedBiases(ITensor& gate, ITensor& up, ITensor& down) noexcept {
        call("set_gated_biases", &gate, &up, &down);
    }
    void setQuantizationStatic(ITensor& scale, DataType type) noexcept {
        call("set_quantization_static", &scale, type);
    }
    void setQuantizationDynamicDblQ(ITensor& scale, DataType type, const Dims& blockShape,
                                    DataType scaleType) noexcept {
        call("set_quantization_dynamic_dbl_q", &scale, type, blockShape, scaleType);
    }
    void setSwigluParams(float limit, float alpha, float beta) noexcept {
        call("set_swiglu_params", limit, alpha, beta);
    }
};

}  // namespace nvinfer1
