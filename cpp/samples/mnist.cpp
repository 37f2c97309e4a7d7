// Builds an ONNX digit classifier, saves it as mnist.engine, loads that, and classifies MNIST's digits.

#include "digits.hpp"

int main(int argc, char** argv) {
    require(argc == 4, "go on without these arguments: MODEL.onnx IMAGES LABELS");
    const bool onGpu = isOnGpu();
    const Digits digits(argv[2], argv[3]);
    Logger logger;
    buildClassifier(logger, argv[1], "mnist.engine", [onGpu](nvinfer1::IBuilderConfig& config) {
        if (onGpu) config.setFlag(nvinfer1::BuilderFlag::kFP16);
    });
    classify(logger, "mnist.engine", digits, 0);
}
