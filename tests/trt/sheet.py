"""Many layers' results in one engine, each beside what it should be."""

import numpy as np
import onnx
import onnxruntime

import tensorkiln.trt as trt
from tensorkiln.dtypes import DType
from tensorkiln.trt.values import data_type_of
from tests.trt import support


def reference(op_type, *inputs, outputs=1, **attributes):
    """What onnxruntime gives for one node."""
    feeds = {f"in{place}": np.asarray(array) for place, array in enumerate(inputs) if array is not None}
    names = [f"in{place}" * (array is not None) for place, array in enumerate(inputs)]
    node = onnx.helper.make_node(op_type, names, [f"out{place}" for place in range(outputs)], **attributes)
    declared = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    graph = onnx.helper.make_graph([node], "one", declared, [onnx.ValueInfoProto(name=name) for name in node.output])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=9)
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    return results[0] if outputs == 1 else results


def configured(layer, **attributes):
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def wired(layer, inputs):
    for place, tensor in inputs.items():
        layer.set_input(place, tensor)
    return layer


def tensor_of(item):
    return item if isinstance(item, trt.ITensor) else item.get_output(0)


class Sheet:
    def __init__(self, api=trt, flags=0):
        self.api = api
        self.builder, self.network, _ = support.start(api, flags)
        self.log = self.builder.logger
        self.feeds, self.shapes, self.values, self.expected = {}, {}, {}, {}
        self._random = np.random.default_rng(0)

    def random(self, *shape):
        return self._random.standard_normal(shape).astype(np.float32)

    def input(self, array, dynamic=()):
        """The `dynamic` axes range around the array's sizes."""
        array, name = np.asarray(array), f"input{len(self.feeds)}"
        self.feeds[name] = array
        if dynamic:
            self.shapes[name] = [
                [max(size + change, 1) if axis in dynamic else size for axis, size in enumerate(array.shape)]
                for change in (-1, 1, 3)
            ]
        shape = [-1 if axis in dynamic else size for axis, size in enumerate(array.shape)]
        dtype = data_type_of(DType.of(array.dtype))
        return self.network.add_input(name, dtype, shape[self.network.has_implicit_batch_dimension :])

    def shape_input(self, array, *bounds):
        tensor = self.input(array)
        self.values[tensor.name] = bounds
        return tensor

    def constant(self, contents, dtype=None):
        array = np.array(contents, dtype)
        return self.network.add_constant(array.shape, array).get_output(0)

    def integers(self, contents):
        return self.constant(contents, np.int32)

    def combined(self, op, one, other):
        op = trt.ElementWiseOperation[op]
        return self.network.add_elementwise(tensor_of(one), tensor_of(other), op).get_output(0)

    def expect(self, item, array, shape=None, tolerance=2e-5):
        """`shape` is what should be known before the build, if that is not all of it."""
        tensor, array = tensor_of(item), np.asarray(array)
        known = array.shape[self.network.has_implicit_batch_dimension :] if shape is None else shape
        assert tensor.shape == known, self.log.errors
        assert tensor.dtype == data_type_of(DType.of(array.dtype))
        self.network.mark_output(tensor)
        self.expected[tensor.name] = array, tolerance

    def check(self):
        """Returns the engine."""
        assert not self.log.errors
        options = {"max_batch_size": 4} if self.network.has_implicit_batch_dimension else {}
        engine = support.build(self.network, self.shapes, self.values, api=self.api, **options)
        results = support.execute(engine, self.feeds)
        assert self.expected
        for name, (array, tolerance) in self.expected.items():
            np.testing.assert_allclose(results[name], array, rtol=tolerance, atol=tolerance, err_msg=name, strict=True)
        return engine
