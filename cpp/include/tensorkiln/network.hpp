// The network. Each method for adding a layer logs what is wrong and returns null if it can't.

#pragma once

#include "control.hpp"
#include "layers.hpp"
#include "transformer.hpp"

namespace nvuffparser {
class IUffParser;
}

namespace tensorkiln {

inline Remote* makeLayer(const std::string& className) {
#define TENSORKILN_LAYER(Name) \
    if (className == "I" #Name "Layer") return new nvinfer1::I##Name##Layer();
    // clang-format off
    TENSORKILN_LAYER(Convolution) TENSORKILN_LAYER(Deconvolution) TENSORKILN_LAYER(Pooling)
    TENSORKILN_LAYER(FullyConnected) TENSORKILN_LAYER(LRN) TENSORKILN_LAYER(MatrixMultiply) TENSORKILN_LAYER(Einsum)
    TENSORKILN_LAYER(Activation) TENSORKILN_LAYER(ParametricReLU) TENSORKILN_LAYER(Scale) TENSORKILN_LAYER(ElementWise)
    TENSORKILN_LAYER(Unary) TENSORKILN_LAYER(Select) TENSORKILN_LAYER(Identity) TENSORKILN_LAYER(Cast)
    TENSORKILN_LAYER(Quantize) TENSORKILN_LAYER(Dequantize) TENSORKILN_LAYER(Reduce) TENSORKILN_LAYER(Cumulative)
    TENSORKILN_LAYER(SoftMax) TENSORKILN_LAYER(RaggedSoftMax) TENSORKILN_LAYER(Normalization) TENSORKILN_LAYER(TopK)
    TENSORKILN_LAYER(Constant) TENSORKILN_LAYER(Fill) TENSORKILN_LAYER(Shape) TENSORKILN_LAYER(Assertion)
    TENSORKILN_LAYER(Shuffle) TENSORKILN_LAYER(Squeeze) TENSORKILN_LAYER(Unsqueeze) TENSORKILN_LAYER(Concatenation)
    TENSORKILN_LAYER(Slice) TENSORKILN_LAYER(Padding) TENSORKILN_LAYER(Resize) TENSORKILN_LAYER(GridSample)
    TENSORKILN_LAYER(Gather) TENSORKILN_LAYER(Scatter) TENSORKILN_LAYER(OneHot) TENSORKILN_LAYER(ReverseSequence)
    TENSORKILN_LAYER(NonZero) TENSORKILN_LAYER(NMS) TENSORKILN_LAYER(PluginV2) TENSORKILN_LAYER(PluginV3)
    TENSORKILN_LAYER(RNNv2)
    TENSORKILN_LAYER(TripLimit) TENSORKILN_LAYER(Recurrence) TENSORKILN_LAYER(Iterator) TENSORKILN_LAYER(LoopOutput)
    TENSORKILN_LAYER(Condition) TENSORKILN_LAYER(IfConditionalInput) TENSORKILN_LAYER(IfConditionalOutput)
    TENSORKILN_LAYER(DynamicQuantize) TENSORKILN_LAYER(AttentionInput) TENSORKILN_LAYER(AttentionOutput)
    TENSORKILN_LAYER(RotaryEmbedding) TENSORKILN_LAYER(KVCacheUpdate) TENSORKILN_LAYER(MoE)
    // clang-format on
#undef TENSORKILN_LAYER
                                                                return new nvinfer1::ILayer();
}

}  // namespace tensorkiln

namespace nvinfer1 {

class INetworkDefinition : public tensorkiln::Root {
public:
    TENSORKILN_ATTRIBUTE(const char*, Name, "name")
    bool hasImplicitBatchDimension() const noexcept { return get<bool>("has_implicit_batch_dimension"); }
    bool hasExplicitPrecision() const noexcept { return get<bool>("has_explicit_precision"); }
    NetworkDefinitionCreationFlags getFlags() const noexcept { return get<NetworkDefinitionCreationFlags>("flags"); }
    bool getFlag(NetworkDefinitionCreationFlag flag) const noexcept { return call<bool>("get_flag", flag); }

    TENSORKILN_RECORDER(logger())

    int32_t getNbLayers() const noexcept { return get<int32_t>("num_layers"); }
    int32_t getNbInputs() const noexcept { return get<int32_t>("num_inputs"); }
    int32_t getNbOutputs() const noexcept { return get<int32_t>("num_outputs"); }
    // It is of its own class, so it can be cast to that.
    ILayer* getLayer(int32_t index) const noexcept { return call<ILayer*>("get_layer", index); }
    ITensor* getInput(int32_t index) const noexcept { return call<ITensor*>("get_input", index); }
    ITensor* getOutput(int32_t index) const noexcept { return call<ITensor*>("get_output", index); }

    void markOutput(ITensor& tensor) noexcept { call("mark_output", &tensor); }
    void unmarkOutput(ITensor& tensor) noexcept { call("unmark_output", &tensor); }
    bool markOutputForShapes(ITensor& tensor) noexcept { return call<bool>("mark_output_for_shapes", &tensor); }
    bool unmarkOutputForShapes(ITensor& tensor) noexcept { return call<bool>("unmark_output_for_shapes", &tensor); }
    bool markDebug(ITensor& tensor) noexcept { return call<bool>("mark_debug", &tensor); }
    bool unmarkDebug(ITensor& tensor) noexcept { return call<bool>("unmark_debug", &tensor); }
    bool isDebugTensor(const ITensor& tensor) const noexcept { return call<bool>("is_debug_tensor", &tensor); }
    bool markUnfusedTensorsAsDebugTensors() noexcept {
        return tensorkiln::complain(logger(), "INetworkDefinition",
                                    "There are no debug tensors. Mark tensors as outputs instead.");
    }
    void removeTensor(ITensor& tensor) noexcept { call("remove_tensor", &tensor); }
    bool setWeightsName(Weights weights, const char* name) noexcept {
        return call<bool>("set_weights_name", weights, name);
    }
    bool markWeightsRefittable(const char* name) noexcept { return call<bool>("mark_weights_refittable", name); }
    bool unmarkWeightsRefittable(const char* name) noexcept { return call<bool>("unmark_weights_refittable", name); }
    bool areWeightsMarkedRefittable(const char* name) const noexcept {
        return call<bool>("are_weights_marked_refittable", name);
    }

    ITensor* addInput(const char* name, DataType type, const Dims& dimensions) noexcept {
        return call<ITensor*>("add_input", name, type, dimensions);
    }
    IConstantLayer* addConstant(const Dims& dimensions, Weights weights) noexcept {
        return call<IConstantLayer*>("add_constant", dimensions, weights);
    }
    IConvolutionLayer* addConvolutionNd(ITensor& input, int64_t nbOutputMaps, const Dims& kernelSize,
                                        Weights kernelWeights, Weights biasWeights) noexcept {
        return call<IConvolutionLayer*>("add_convolution_nd", &input, nbOutputMaps, kernelSize, kernelWeights,
                                        biasWeights);
    }
    IDeconvolutionLayer* addDeconvolutionNd(ITensor& input, int64_t nbOutputMaps, const Dims& kernelSize,
                                            Weights kernelWeights, Weights biasWeights) noexcept {
        return call<IDeconvolutionLayer*>("add_deconvolution_nd", &input, nbOutputMaps, kernelSize, kernelWeights,
                                          biasWeights);
    }
    IPoolingLayer* addPoolingNd(ITensor& input, PoolingType type, const Dims& windowSize) noexcept {
        return call<IPoolingLayer*>("add_pooling_nd", &input, type, windowSize);
    }
    ILRNLayer* addLRN(ITensor& input, int64_t window, float alpha, float beta, float k) noexcept {
        return call<ILRNLayer*>("add_lrn", &input, window, alpha, beta, k);
    }
    IMatrixMultiplyLayer* addMatrixMultiply(ITensor& input0, MatrixOperation op0, ITensor& input1,
                                            MatrixOperation op1) noexcept {
        return call<IMatrixMultiplyLayer*>("add_matrix_multiply", &input0, op0, &input1, op1);
    }
    IActivationLayer* addActivation(ITensor& input, ActivationType type) noexcept {
        return call<IActivationLayer*>("add_activation", &input, type);
    }
    IParametricReLULayer* addParametricReLU(ITensor& input, ITensor& slopes) noexcept {
        return call<IParametricReLULayer*>("add_parametric_relu", &input, &slopes);
    }
    IScaleLayer* addScale(ITensor& input, ScaleMode mode, Weights shift, Weights scale, Weights power) noexcept {
        return call<IScaleLayer*>("add_scale", &input, mode, shift, scale, power);
    }
    IScaleLayer* addScaleNd(ITensor& input, ScaleMode mode, Weights shift, Weights scale, Weights power,
                            int32_t channelAxis) noexcept {
        return call<IScaleLayer*>("add_scale_nd", &input, mode, shift, scale, power, channelAxis);
    }
    IElementWiseLayer* addElementWise(ITensor& input1, ITensor& input2, ElementWiseOperation op) noexcept {
        return call<IElementWiseLayer*>("add_elementwise", &input1, &input2, op);
    }
    IUnaryLayer* addUnary(ITensor& input, UnaryOperation operation) noexcept {
        return call<IUnaryLayer*>("add_unary", &input, operation);
    }
    ISelectLayer* addSelect(ITensor& condition, ITensor& thenInput, ITensor& elseInput) noexcept {
        return call<ISelectLayer*>("add_select", &condition, &thenInput, &elseInput);
    }
    IIdentityLayer* addIdentity(ITensor& input) noexcept { return call<IIdentityLayer*>("add_identity", &input); }
    ICastLayer* addCast(ITensor& input, DataType toType) noexcept {
        return call<ICastLayer*>("add_cast", &input, toType);
    }
    IQuantizeLayer* addQuantize(ITensor& input, ITensor& scale) noexcept {
        return call<IQuantizeLayer*>("add_quantize", &input, &scale);
    }
    IQuantizeLayer* addQuantize(ITensor& input, ITensor& scale, DataType outputType) noexcept {
        return call<IQuantizeLayer*>("add_quantize", &input, &scale, outputType);
    }
    IDequantizeLayer* addDequantize(ITensor& input, ITensor& scale) noexcept {
        return call<IDequantizeLayer*>("add_dequantize", &input, &scale);
    }
    IDequantizeLayer* addDequantize(ITensor& input, ITensor& scale, DataType outputType) noexcept {
        return call<IDequantizeLayer*>("add_dequantize", &input, &scale, outputType);
    }
    IReduceLayer* addReduce(ITensor& input, ReduceOperation operation, uint32_t reduceAxes,
                            bool keepDimensions) noexcept {
        return call<IReduceLayer*>("add_reduce", &input, operation, reduceAxes, keepDimensions);
    }
    ICumulativeLayer* addCumulative(ITensor& input, ITensor& axis, CumulativeOperation operation, bool exclusive,
                                    bool reverse) noexcept {
        return call<ICumulativeLayer*>("add_cumulative", &input, &axis, operation, exclusive, reverse);
    }
    ISoftMaxLayer* addSoftMax(ITensor& input) noexcept { return call<ISoftMaxLayer*>("add_softmax", &input); }
    IRaggedSoftMaxLayer* addRaggedSoftMax(ITensor& input, ITensor& bounds) noexcept {
        return call<IRaggedSoftMaxLayer*>("add_ragged_softmax", &input, &bounds);
    }
    INormalizationLayer* addNormalization(ITensor& input, ITensor& scale, ITensor& bias, uint32_t axesMask) noexcept {
        return call<INormalizationLayer*>("add_normalization", &input, &scale, &bias, axesMask);
    }
    ITopKLayer* addTopK(ITensor& input, TopKOperation op, int32_t k, uint32_t reduceAxes,
                        DataType indicesType = DataType::kINT32) noexcept {
        return call<ITopKLayer*>("add_topk", &input, op, k, reduceAxes, indicesType);
    }
    IFillLayer* addFill(const Dims& dimensions, FillOperation op) noexcept {
        return call<IFillLayer*>("add_fill", dimensions, op);
    }
    IFillLayer* addFill(const Dims& dimensions, FillOperation op, DataType outputType) noexcept {
        return call<IFillLayer*>("add_fill", dimensions, op, outputType);
    }
    IShapeLayer* addShape(ITensor& input) noexcept {
        return call<IShapeLayer*>(NV_TENSORRT_MAJOR >= 10 ? "add_wide_shape" : "add_shape", &input);
    }
    IAssertionLayer* addAssertion(ITensor& condition, const char* message) noexcept {
        return call<IAssertionLayer*>("add_assertion", &condition, message);
    }
    IShuffleLayer* addShuffle(ITensor& input) noexcept { return call<IShuffleLayer*>("add_shuffle", &input); }
    ISqueezeLayer* addSqueeze(ITensor& input, ITensor& axes) noexcept {
        return call<ISqueezeLayer*>("add_squeeze", &input, &axes);
    }
    IUnsqueezeLayer* addUnsqueeze(ITensor& input, ITensor& axes) noexcept {
        return call<IUnsqueezeLayer*>("add_unsqueeze", &input, &axes);
    }
    ISliceLayer* addSlice(ITensor& input, const Dims& start, const Dims& size, const Dims& stride) noexcept {
        return call<ISliceLayer*>("add_slice", &input, start, size, stride);
    }
    IPaddingLayer* addPaddingNd(ITensor& input, const Dims& prePadding, const Dims& postPadding) noexcept {
        return call<IPaddingLayer*>("add_padding_nd", &input, prePadding, postPadding);
    }
    IResizeLayer* addResize(ITensor& input) noexcept { return call<IResizeLayer*>("add_resize", &input); }
    IGridSampleLayer* addGridSample(ITensor& input, ITensor& grid) noexcept {
        return call<IGridSampleLayer*>("add_grid_sample", &input, &grid);
    }
    IGatherLayer* addGather(ITensor& data, ITensor& indices, int32_t axis) noexcept {
        return call<IGatherLayer*>("add_gather", &data, &indices, axis);
    }
    IGatherLayer* addGatherV2(ITensor& data, ITensor& indices, GatherMode mode) noexcept {
        return call<IGatherLayer*>("add_gather_v2", &data, &indices, mode);
    }
    IScatterLayer* addScatter(ITensor& data, ITensor& indices, ITensor& updates, ScatterMode mode) noexcept {
        return call<IScatterLayer*>("add_scatter", &data, &indices, &updates, mode);
    }
    IOneHotLayer* addOneHot(ITensor& indices, ITensor& values, ITensor& depth, int32_t axis) noexcept {
        return call<IOneHotLayer*>("add_one_hot", &indices, &values, &depth, axis);
    }
    IReverseSequenceLayer* addReverseSequence(ITensor& input, ITensor& sequenceLens) noexcept {
        return call<IReverseSequenceLayer*>("add_reverse_sequence", &input, &sequenceLens);
    }
    INonZeroLayer* addNonZero(ITensor& input, DataType indicesType = DataType::kINT32) noexcept {
        return call<INonZeroLayer*>("add_non_zero", &input, indicesType);
    }
    INMSLayer* addNMS(ITensor& boxes, ITensor& scores, ITensor& maxOutputBoxesPerClass,
                      DataType indicesType = DataType::kINT32) noexcept {
        return call<INMSLayer*>("add_nms", &boxes, &scores, &maxOutputBoxesPerClass, indicesType);
    }
    INormalizationLayer* addNormalizationV2(ITensor& input, ITensor& scale, ITensor& bias, uint32_t axesMask) noexcept {
        return call<INormalizationLayer*>("add_normalization_v2", &input, &scale, &bias, axesMask);
    }
    IDynamicQuantizeLayer* addDynamicQuantize(ITensor& input, int32_t axis, int32_t blockSize, DataType outputType,
                                              DataType scaleType) noexcept {
        return call<IDynamicQuantizeLayer*>("add_dynamic_quantize", &input, axis, blockSize, outputType, scaleType);
    }
    IDynamicQuantizeLayer* addDynamicQuantizeV2(ITensor& input, const Dims& blockShape, DataType outputType,
                                                DataType scaleType) noexcept {
        return call<IDynamicQuantizeLayer*>("add_dynamic_quantize_v2", &input, blockShape, outputType, scaleType);
    }
    IAttention* addAttention(ITensor& query, ITensor& key, ITensor& value, AttentionNormalizationOp normOp,
                             bool causal) noexcept {
        return call<IAttention*>("add_attention", &query, &key, &value, normOp, causal);
    }
    IAttention* addAttentionV2(ITensor& query, ITensor& key, ITensor& value, AttentionNormalizationOp normOp,
                               CausalMaskKind causalKind) noexcept {
        return call<IAttention*>("add_attention_v2", &query, &key, &value, normOp, causalKind);
    }
    IRotaryEmbeddingLayer* addRotaryEmbedding(ITensor& input, ITensor& cosCache, ITensor& sinCache, bool interleaved,
                                              int32_t rotaryEmbeddingDim) noexcept {
        return call<IRotaryEmbeddingLayer*>("add_rotary_embedding", &input, &cosCache, &sinCache, interleaved,
                                            rotaryEmbeddingDim);
    }
    IKVCacheUpdateLayer* addKVCacheUpdate(ITensor& cache, ITensor& update, ITensor& writeIndices,
                                          KVCacheMode cacheMode) noexcept {
        return call<IKVCacheUpdateLayer*>("add_kv_cache_update", &cache, &update, &writeIndices, cacheMode);
    }
    IMoELayer* addMoE(ITensor& hiddenStates, ITensor& selectedExperts, ITensor& scores) noexcept {
        return call<IMoELayer*>("add_moe", &hiddenStates, &selectedExperts, &scores);
    }
    // It is refused, with an error that names the collective.
    ILayer* addDistCollective(ITensor& input, CollectiveOperation op, ReduceOperation reduceOp, int64_t root, int64_t*,
                              int64_t) noexcept {
        return call<ILayer*>("add_dist_collective", &input, op, reduceOp, root, Dims{});
    }
    ILoop* addLoop() noexcept { return call<ILoop*>("add_loop"); }
    IIfConditional* addIfConditional() noexcept { return call<IIfConditional*>("add_if_conditional"); }
    IConcatenationLayer* addConcatenation(ITensor* const* inputs, int32_t nbInputs) noexcept {
        return call<IConcatenationLayer*>("add_concatenation", tensorkiln::listOf(inputs, nbInputs));
    }
    IEinsumLayer* addEinsum(ITensor* const* inputs, int32_t nbInputs, const char* equation) noexcept {
        return call<IEinsumLayer*>("add_einsum", tensorkiln::listOf(inputs, nbInputs), equation);
    }
    // The network keeps a clone of the plugin.
    IPluginV2Layer* addPluginV2(ITensor* const* inputs, int32_t nbInputs, IPluginV2& plugin) noexcept {
        return call<IPluginV2Layer*>("add_plugin_v2", tensorkiln::listOf(inputs, nbInputs), &plugin);
    }
    IPluginV3Layer* addPluginV3(ITensor* const* inputs, int32_t nbInputs, ITensor* const* shapeInputs,
                                int32_t nbShapeInputs, IPluginV3& plugin) noexcept {
        return call<IPluginV3Layer*>("add_plugin_v3", tensorkiln::listOf(inputs, nbInputs),
                                     tensorkiln::listOf(shapeInputs, nbShapeInputs), &plugin);
    }

    // Those that version 10 has dropped

    IConvolutionLayer* addConvolution(ITensor& input, int64_t nbOutputMaps, const DimsHW& kernelSize,
                                      Weights kernelWeights, Weights biasWeights) noexcept {
        return call<IConvolutionLayer*>("add_convolution", &input, nbOutputMaps, kernelSize, kernelWeights,
                                        biasWeights);
    }
    IDeconvolutionLayer* addDeconvolution(ITensor& input, int64_t nbOutputMaps, const DimsHW& kernelSize,
                                          Weights kernelWeights, Weights biasWeights) noexcept {
        return call<IDeconvolutionLayer*>("add_deconvolution", &input, nbOutputMaps, kernelSize, kernelWeights,
                                          biasWeights);
    }
    IPoolingLayer* addPooling(ITensor& input, PoolingType type, const DimsHW& windowSize) noexcept {
        return call<IPoolingLayer*>("add_pooling", &input, type, windowSize);
    }
    IPaddingLayer* addPadding(ITensor& input, const DimsHW& prePadding, const DimsHW& postPadding) noexcept {
        return call<IPaddingLayer*>("add_padding", &input, prePadding, postPadding);
    }
    IFullyConnectedLayer* addFullyConnected(ITensor& input, int32_t nbOutputs, Weights kernelWeights,
                                            Weights biasWeights) noexcept {
        return call<IFullyConnectedLayer*>("add_fully_connected", &input, nbOutputs, kernelWeights, biasWeights);
    }
    // The plugin must last until the build.
    IPluginLayer* addPlugin(ITensor* const* inputs, int32_t nbInputs, IPlugin& plugin) noexcept {
        tensorkiln::LegacyPlugin adapted(plugin);
        return addPluginV2(inputs, nbInputs, adapted);
    }
    IPluginLayer* addPluginExt(ITensor* const* inputs, int32_t nbInputs, IPluginExt& plugin) noexcept {
        return addPlugin(inputs, nbInputs, plugin);
    }
    IRNNv2Layer* addRNNv2(ITensor& input, int32_t layerCount, int32_t hiddenSize, int32_t maxSeqLen,
                          RNNOperation op) noexcept {
        return call<IRNNv2Layer*>("add_rnn_v2", &input, layerCount, hiddenSize, maxSeqLen, op);
    }
    IMatrixMultiplyLayer* addMatrixMultiply(ITensor& input0, bool transpose0, ITensor& input1,
                                            bool transpose1) noexcept {
        auto op = [](bool transpose) { return transpose ? MatrixOperation::kTRANSPOSE : MatrixOperation::kNONE; };
        return addMatrixMultiply(input0, op(transpose0), input1, op(transpose1));
    }

private:
    friend class IBuilder;
    friend class nvuffparser::IUffParser;
};

}  // namespace nvinfer1
