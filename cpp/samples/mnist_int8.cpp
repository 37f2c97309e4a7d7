// Builds an ONNX digit classifier in INT8, with a calibrator and an algorithm selector together, and classifies the
// digits that it was not calibrated on. It keeps the scales in mnist.cache.

#include "digits.hpp"

using namespace nvinfer1;

namespace {

constexpr size_t calibrationDigits = 100;

class Calibrator : public IInt8EntropyCalibrator2 {
public:
    explicit Calibrator(const Digits& digits) : digits_(digits) {}

    size_t given = 0;

    int32_t getBatchSize() const noexcept override { return 1; }

    bool getBatch(void* bindings[], const char* /*names*/[], int32_t /*count*/) noexcept override {
        if (given == calibrationDigits) return false;
        image_.write(digits_.image(given++));
        bindings[0] = image_.data();
        return true;
    }

    const void* readCalibrationCache(size_t& length) noexcept override {
        length = cache_.size();
        return cache_.empty() ? nullptr : cache_.data();
    }

    void writeCalibrationCache(const void* cache, size_t length) noexcept override {
        writeFile("mnist.cache", cache, length);
    }

private:
    const Digits& digits_;
    DeviceFloats image_{Digits::pixels};
    std::string cache_ = readFile("mnist.cache");
};

// It allows the two best-ranked choices of each layer.
class Selector : public IAlgorithmSelector {
public:
    int32_t selectAlgorithms(const IAlgorithmContext& context, const IAlgorithm* const* /*choices*/, int32_t count,
                             int32_t* selection) noexcept override {
        std::printf("%s has %d choices.\n", context.getName(), count);
        for (int32_t at = 0; at < count; ++at) selection[at] = at;
        return std::min(count, 2);
    }

    void reportAlgorithms(const IAlgorithmContext* const* contexts, const IAlgorithm* const* choices,
                          int32_t count) noexcept override {
        for (int32_t at = 0; at < count; ++at) {
            const bool readsInt8 = choices[at]->getAlgorithmIOInfo(0).getDataType() == DataType::kINT8;
            std::printf("%s reads %s, in %.4f ms.\n", contexts[at]->getName(), readsInt8 ? "INT8" : "floats",
                        double{choices[at]->getTimingMSec()});
        }
    }
};

}  // namespace

int main(int argc, char** argv) {
    require(argc == 4, "go on without these arguments: MODEL.onnx IMAGES LABELS");
    std::printf("Building for the %s.\n", isOnGpu() ? "GPU" : "CPU");
    const Digits digits(argv[2], argv[3]);
    require(digits.size() > calibrationDigits, "calibrate on so few digits");
    Logger logger;
    Calibrator calibrator(digits);
    Selector selector;
    buildClassifier(logger, argv[1], "mnist_int8.engine", [&](IBuilderConfig& config) {
        config.setFlag(BuilderFlag::kINT8);
        config.setFlag(BuilderFlag::kREJECT_EMPTY_ALGORITHMS);
        config.setInt8Calibrator(&calibrator);
        config.setAlgorithmSelector(&selector);
    });
    std::printf("The calibrator gave %zu digits.\n", calibrator.given);
    classify(logger, "mnist_int8.engine", digits, calibrationDigits);
}
