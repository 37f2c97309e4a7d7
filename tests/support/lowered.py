"""What an ONNX model lowers to, without building an engine: its values, and its kernels."""

import tensorkiln.trt as trt
from tensorkiln.frontends.onnx import import_model
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import input_shapes
from tensorkiln.trt.building.recipe import network_of
from tests.support.graph_interpreter import evaluate_graph
from tests.support.onnx_models import assert_matches
from tests.trt import support


def graph_of(model, profile):
    network = import_model(model, None)
    return lower(network, input_shapes(network, profile))


def parsed_graph_of(model, profile):
    builder, definition, _ = support.start(trt, 1)
    assert trt.OnnxParser(definition, builder.logger).parse(model.SerializeToString()), builder.logger.errors
    network = network_of(definition._blueprint())
    return lower(network, input_shapes(network, profile))


def assert_lowers_to(net, model, right, tolerance=1e-5, matches=assert_matches):
    """Both as ONNX and through TensorRT's parser, the model gives what the function `right` does."""
    graphs = graph_of(model, net.profile), parsed_graph_of(model, net.profile)
    for inputs in net.feeds():
        wanted = right(inputs)
        for graph in graphs:
            matches(evaluate_graph(graph, inputs), wanted, tolerance)
