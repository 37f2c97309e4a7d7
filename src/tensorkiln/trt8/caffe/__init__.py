"""TensorRT's Caffe parser, which fills a network definition from a .prototxt and a .caffemodel."""

from tensorkiln.trt8.caffe.parser import (
    CaffeParser,
    IBlobNameToTensor,
    ICaffePluginFactoryV2,
    shutdown_protobuf_library,
)

__all__ = ["CaffeParser", "IBlobNameToTensor", "ICaffePluginFactoryV2", "shutdown_protobuf_library"]
