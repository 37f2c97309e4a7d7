// Every layer, on the image {{1, 2}, {3, 4}}.

#include <set>

#include "checks.hpp"

namespace {

// It marks each layer's result as an output, and in the end compares them all.
struct Sheet : Build {
    template <class Layer>
    Layer* expect(Layer* layer, const Floats& values, int32_t index = 0) {
        CHECK(layer != nullptr);
        const std::string name = std::to_string(wanted.size()) + layer->getName();
        wanted[name] = values;
        output(network->addCast(*layer->getOutput(index), DataType::kFLOAT), name.c_str());
        return layer;
    }

    void check() {
        finish();
        for (const auto& [name, got] : run({1, 2, 3, 4})) {
            logger.problems = name;
            CHECK(isClose(got, wanted.at(name)));
        }
        logger.problems.clear();
    }

    std::map<std::string, Floats> wanted;
};

CASE(every_layer) {
    Sheet s;
    INetworkDefinition& n = *s.network;
    const Weights none{DataType::kFLOAT, nullptr, 0};
    const Dims one = shape({1, 1, 1, 1});
    ITensor& x = *n.addInput("x", DataType::kFLOAT, Dims4{1, 1, 2, 2});
    ITensor &two = s.floats(one, {2}), &zero = s.integers(shape({}), {0});

    auto* conv = s.expect(n.addConvolutionNd(x, 1, DimsHW{2, 2}, s.weights(Floats{1, 1, 1, 1}), s.weights(Floats{10})),
                          {11, 12, 13, 14});
    conv->setPaddingNd(DimsHW{1, 1});
    conv->setStride(DimsHW{2, 2});
    CHECK(conv->getStrideNd() == DimsHW{2, 2} && conv->getPadding().w() == 1 && conv->getNbOutputMaps() == 1);
    s.expect(n.addDeconvolution(x, 1, DimsHW{1, 2}, s.weights(Floats{1, 10}), none), {1, 12, 20, 3, 34, 40});
    CHECK(s.expect(n.addPoolingNd(x, PoolingType::kAVERAGE, DimsHW{1, 2}), {1.5, 3.5})->getPoolingType() ==
          PoolingType::kAVERAGE);
    s.expect(n.addFullyConnected(x, 1, s.weights(Floats{1, 0, 0, 2}), none), {9});
    s.expect(n.addLRN(x, 1, 1, 1, 2), {1 / 3.F, 2 / 6.F, 3 / 11.F, 4 / 18.F});
    s.expect(n.addMatrixMultiply(x, MatrixOperation::kTRANSPOSE, x, MatrixOperation::kNONE), {10, 14, 14, 20});
    ITensor* both[] = {&x, &x};
    s.expect(n.addEinsum(both, 2, "abij,abjk->ik"), {7, 10, 15, 22});
    s.expect(n.addConcatenation(both, 2), {1, 2, 1, 2, 3, 4, 3, 4})->setAxis(3);
    auto* clip = s.expect(n.addActivation(x, ActivationType::kCLIP), {1.5, 2, 3, 3});
    clip->setAlpha(1.5);
    clip->setBeta(3);
    CHECK(clip->getType() == LayerType::kACTIVATION && clip->getActivationType() == ActivationType::kCLIP &&
          clip->getBeta() == 3);
    ITensor& negative = *s.expect(n.addUnary(x, UnaryOperation::kNEG), {-1, -2, -3, -4})->getOutput(0);
    s.expect(n.addParametricReLU(negative, two), {-2, -4, -6, -8});
    s.expect(n.addScale(x, ScaleMode::kUNIFORM, s.weights(Floats{1}), s.weights(Floats{2}), none), {3, 5, 7, 9});
    s.expect(n.addScaleNd(x, ScaleMode::kCHANNEL, none, s.weights(Floats{1, 10}), none, 2), {1, 2, 30, 40});
    ITensor& large = *s.expect(n.addElementWise(x, two, ElementWiseOperation::kGREATER), {0, 0, 1, 1})->getOutput(0);
    s.expect(n.addSelect(large, x, negative), {-1, -2, 3, 4});
    s.expect(n.addIdentity(x), {1, 2, 3, 4});
    ITensor& step = s.floats(shape({}), {2});
    s.expect(n.addDequantize(*n.addQuantize(x, step, DataType::kINT8)->getOutput(0), step), {0, 2, 4, 4});
    s.expect(n.addReduce(x, ReduceOperation::kSUM, 1U << 2U, false), {4, 6});
    s.expect(n.addCumulative(x, s.integers(shape({}), {3}), CumulativeOperation::kSUM, false, true), {3, 2, 7, 4});
    s.expect(n.addSoftMax(x), {0.2689F, 0.7311F, 0.2689F, 0.7311F})->setAxes(1U << 3U);
    s.expect(n.addNormalization(x, two, s.floats(one, {1}), 1U << 3U), {-1, 3, -1, 3});
    s.expect(s.expect(n.addTopK(x, TopKOperation::kMIN, 1, 1U << 2U), {1, 2}), {0, 0}, 1);
    auto* fill = s.expect(n.addFill(shape({3}), FillOperation::kLINSPACE, DataType::kFLOAT), {5, 7, 9});
    fill->setAlpha(5);
    fill->setBeta(2);
    CHECK(s.expect(n.addShape(x), {1, 1, 2, 2})->getOutput(0)->getType() == DataType::kINT64);
    auto* shuffle = s.expect(n.addShuffle(x), {1, 3, 2, 4});
    shuffle->setFirstTranspose(Permutation{{0, 1, 3, 2}});
    shuffle->setReshapeDimensions(shape({-1}));
    CHECK(shuffle->getFirstTranspose().order[2] == 3 && shuffle->getOutput(0)->getDimensions() == shape({4}));
    ITensor& rows = *s.expect(n.addSqueeze(x, s.integers(shape({1}), {0})), {1, 2, 3, 4})->getOutput(0);
    CHECK(n.addUnsqueeze(rows, s.integers(shape({1}), {3}))->getOutput(0)->getDimensions() == shape({1, 2, 2, 1}));
    s.expect(n.addRaggedSoftMax(rows, s.integers(shape({1, 2, 1}), {1, 2})), {1, 0, 0.2689F, 0.7311F});
    s.expect(n.addSlice(x, Dims4{0, 0, 1, 0}, Dims4{1, 1, 1, 3}, Dims4{1, 1, 1, 1}), {3, 4, 3})
        ->setMode(SliceMode::kWRAP);
    s.expect(n.addPaddingNd(x, DimsHW{0, 1}, DimsHW{-1, 0}), {0, 1, 2});
    float scales[] = {1, 1, 1, 2}, found[4] = {};
    auto* resize = s.expect(n.addResize(x), {1, 4 / 3.F, 5 / 3.F, 2, 3, 10 / 3.F, 11 / 3.F, 4});
    resize->setScales(scales, 4);
    resize->setResizeMode(ResizeMode::kLINEAR);
    resize->setAlignCorners(true);
    CHECK(resize->getScales(4, found) == 4 && found[3] == 2 && resize->getScales(2, found) == -1);
    s.expect(n.addGridSample(x, s.floats(shape({1, 1, 1, 2}), {1, -1})), {2})->setAlignCorners(true);
    s.expect(n.addGather(x, zero, 3), {1, 3});
    ITensor& corner = s.integers(shape({1, 4}), {0, 0, 1, 0});
    s.expect(n.addGatherV2(x, corner, GatherMode::kND), {3});
    s.expect(n.addScatter(x, corner, s.floats(shape({1}), {9}), ScatterMode::kND), {1, 2, 9, 4});
    s.expect(n.addOneHot(zero, s.floats(shape({2}), {5, 6}), s.integers(shape({}), {2}), 0), {6, 5});
    auto* reverse = s.expect(n.addReverseSequence(x, s.integers(shape({2}), {2, 1})), {2, 1, 3, 4});
    reverse->setBatchAxis(2);
    reverse->setSequenceAxis(3);
    s.expect(n.addReduce(*n.addNonZero(large)->getOutput(0), ReduceOperation::kSUM, 2U, false), {0, 0, 2, 1});
    s.expect(n.addNMS(s.floats(shape({1, 2, 4}), {0, 0, 1, 1, 5, 5, 6, 6}), rows, s.integers(shape({}), {1})), {2}, 1);
    CHECK(n.addAssertion(*n.addElementWise(zero, zero, ElementWiseOperation::kEQUAL)->getOutput(0), "why")
              ->getMessage() == std::string("why"));

    IRNNv2Layer* rnn = s.expect(n.addRNNv2(rows, 1, 1, 2, RNNOperation::kRELU), {3, 13});
    rnn->setWeightsForGate(0, RNNGateType::kINPUT, true, s.weights(Floats{1, 1}));
    rnn->setWeightsForGate(0, RNNGateType::kINPUT, false, s.weights(Floats{2}));
    for (const bool isW : {true, false}) rnn->setBiasForGate(0, RNNGateType::kINPUT, isW, s.weights(Floats{0}));

    ILoop* loop = n.addLoop();
    CHECK(loop->addTripLimit(s.integers(shape({}), {2}), TripLimit::kCOUNT)->getLoop() == loop);
    IRecurrenceLayer* total = loop->addRecurrence(s.floats(shape({1, 1, 2}), {0, 100}));
    total->setInput(
        1, *n.addElementWise(*total->getOutput(0), *loop->addIterator(x, 2)->getOutput(0), ElementWiseOperation::kSUM)
                ->getOutput(0));
    s.expect(loop->addLoopOutput(*total->getOutput(0), LoopOutput::kLAST_VALUE), {4, 106});

    IIfConditional* branch = n.addIfConditional();
    ITensor& sum = *n.addReduce(x, ReduceOperation::kSUM, 15U, false)->getOutput(0);
    CHECK(branch->setCondition(*n.addElementWise(sum, step, ElementWiseOperation::kLESS)->getOutput(0))
              ->getConditional() == branch);
    ITensor& inside = *branch->addInput(x)->getOutput(0);
    s.expect(branch->addOutput(inside, *n.addElementWise(inside, inside, ElementWiseOperation::kPROD)->getOutput(0)),
             {1, 4, 9, 16});

    IAttention* attention = n.addAttention(x, x, x, AttentionNormalizationOp::kNONE, true);
    CHECK(attention->getCausalKind() == CausalMaskKind::kUPPER_LEFT && attention->getMask() == nullptr);
    s.expect(n.addIdentity(*attention->getOutput(0)), {5, 10, 86, 122});
    s.expect(n.addRotaryEmbedding(x, s.floats(shape({1, 2, 1}), {1, 0}), s.floats(shape({1, 2, 1}), {0, 1}), false, 0),
             {1, 2, -4, 3});
    ITensor& row = s.floats(shape({1, 1, 1, 2}), {8, 9});
    s.expect(n.addKVCacheUpdate(x, row, s.integers(shape({1}), {1}), KVCacheMode::kLINEAR), {1, 2, 8, 9});
    ITensor& same = s.floats(shape({1, 2, 2}), {1, 0, 0, 1});
    s.expect(n.addMoE(rows, s.integers(shape({1, 2, 1}), {0, 0}), s.floats(shape({1, 2, 1}), {1, 2})), {1, 4, 18, 32})
        ->setGatedWeights(same, same, same, MoEActType::kNONE);
    s.expect(n.addDynamicQuantize(x, 3, 2, DataType::kFP4, DataType::kFLOAT), {2 / 6.F, 4 / 6.F}, 1);

    std::set<LayerType> types;
    for (int32_t at = 0; at < n.getNbLayers(); ++at) types.insert(n.getLayer(at)->getType());
    // All but the three kinds of plugin, and collectives.
    CHECK(int32_t(types.size()) == EnumMax<LayerType>() - 4);
    CHECK(n.getLayer(2) == conv && dynamic_cast<IConvolutionLayer*>(n.getLayer(2)) != nullptr &&
          conv->getInput(0) == &x);
    s.check();
}

CASE(weights_of_four_bits) {
    Sheet s;
    s.network->addInput("x", DataType::kFLOAT, Dims4{1, 1, 2, 2});
    const uint8_t pairs[] = {0x81, 0x07};
    auto* codes = s.network->addConstant(shape({3}), {DataType::kINT4, pairs, 3});
    const Weights back = codes->getWeights();
    CHECK(back.type == DataType::kINT4 && back.count == 3 && *static_cast<const uint8_t*>(back.values) == pairs[0]);
    s.expect(s.network->addDequantize(*codes->getOutput(0), s.floats(shape({}), {2}), DataType::kFLOAT), {2, -16, 14});
    s.check();
}

CASE(weights_are_read_at_the_build) {
    Build b;
    auto replaced = std::make_unique<Floats>(1, 7.F);
    float kernel = 0;
    ITensor* x = b.network->addInput("x", DataType::kFLOAT, Dims4{1, 1, 1, 2});
    auto* conv = b.network->addConvolutionNd(*x, 1, DimsHW{1, 1}, {DataType::kFLOAT, replaced->data(), 1}, {});
    conv->setKernelWeights({DataType::kFLOAT, &kernel, 1});
    replaced.reset();
    CHECK(conv->getKernelWeights().values == &kernel && conv->getBiasWeights().count == 0);
    b.output(conv, "y");
    for (const float value : {3.F, 5.F}) {
        kernel = value;
        b.finish();
        CHECK(isClose(b.run({1, 2})["y"], {value, 2 * value}));
    }
}

CASE(wrong_calls_are_logged) {
    Build b, other;
    INetworkDefinition& n = *b.network;
    ITensor* x = n.addInput("x", DataType::kFLOAT, Dims4{-1, 1, 2, 2});
    CHECK(n.addInput("x", DataType::kFLOAT, Dims2{1, 1}) == nullptr && logger.said("another input has it"));
    CHECK(n.addInput(nullptr, DataType::kFLOAT, Dims2{1, 1}) == nullptr && logger.said("must be of type str"));
    CHECK(n.addInput("z", DataType::kFLOAT, Dims{9, {}}) == nullptr && logger.said("not 9"));
    CHECK(n.addInput("z", DataType(77), Dims2{1, 1}) == nullptr && logger.said("77 is not a valid DataType"));
    CHECK(n.addConstant(shape({3}), {DataType::kFLOAT, nullptr, 3}) == nullptr && logger.said("but no values"));
    CHECK(n.getLayer(5) == nullptr && logger.said("There is no layer 5"));
    CHECK(other.network->addIdentity(*x) == nullptr && logger.said("another builder"));
    b.output(n.addConvolutionNd(*x, 1, DimsHW{2, 2}, b.weights(Floats{1, 2, 3}), {}), "y");
    IOptimizationProfile* profile = b.builder->createOptimizationProfile();
    profile->setDimensions("x", OptProfileSelector::kMIN, Dims4{1, 1, 2, 2});
    CHECK(!profile->isValid() && b.config->addOptimizationProfile(profile) == -1 &&
          logger.said("needs a kMIN, a kOPT"));
    b.range("x", Dims4{1, 1, 2, 2}, Dims4{2, 1, 2, 2});
    CHECK(b.builder->buildSerializedNetwork(n, *b.config) == nullptr && logger.said("[Convolution]"));
    b.config->setDLACore(0);
    CHECK(logger.said("has no effect"));
}

}  // namespace
