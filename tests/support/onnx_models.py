"""Writing small ONNX models in a few lines, and asking onnxruntime for the right answers."""

import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

_NEWEST_ONNXRUNTIME_OPSET = 25


class Net:
    """`net.Conv(x, weights, pads=[1] * 4)` adds a node and returns its output's name. Arrays become weights."""

    def __init__(self, opset=19, seed=0):
        self.opset = opset
        self.rng = np.random.default_rng(seed)
        self.inputs = {}
        self.profile = {}
        self.nodes = []
        self.initializers = []
        self.bounds = {}
        self._samplers = {}
        self._numbers = itertools.count()
        self._runs = 1

    def input(self, *shape, dtype=np.float32, name=None, sample=None):
        """A dimension may be (min, opt, max), or (name, min, opt, max). `sample` makes contents for a shape."""
        name = name or f"x{len(self.inputs)}"
        if sample is not None:
            self._samplers[name] = lambda shape, dtype: np.asarray(sample(shape)).astype(dtype).reshape(shape)
        labels = [size if isinstance(size, int) else size[0] if len(size) == 4 else None for size in shape]
        self.inputs[name] = (np.dtype(dtype), labels)
        self.profile[name] = [
            tuple(size if isinstance(size, int) else size[place] for size in shape) for place in (-3, -2, -1)
        ]
        return name

    def integers(self, low, high, *shape, dtype=np.int64):
        """An input of numbers from `low` up to but not including `high`."""
        return self.input(*shape, dtype=dtype, sample=lambda shape: self.rng.integers(low, high, shape))

    def in_turn(self, *contents, dtype=np.int64):
        """An input that has each of these in turn. There is a run for each."""
        self._runs = max(self._runs, len(contents))
        turns = itertools.cycle(contents)
        return self.input(*np.shape(contents[0]), dtype=dtype, sample=lambda _: next(turns))

    def body(self, function, *types):
        """A subgraph of the nodes that `function` adds, with an input for each dtype or (dtype, rank)."""
        outer, self.nodes = self.nodes, []
        inputs = []
        for dtype, rank in (kind if isinstance(kind, tuple) else (kind, None) for kind in types):
            element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            shape = None if rank is None else [None] * rank
            inputs.append(helper.make_tensor_value_info(f"p{next(self._numbers)}", element, shape))
        results = [self.Identity(result) for result in function(*(item.name for item in inputs))]
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, "body", inputs, list(map(helper.make_empty_tensor_value_info, results)))

    def weights(self, *shape, dtype=np.float32):
        """Random, and scaled so that a layer keeps its input's magnitude."""
        scale = max(np.prod(shape[1:]), 1) ** -0.5
        return (self.rng.standard_normal(shape) * scale).astype(dtype)

    def conv(self, data, channels, maps, *taps, group=1, **attributes):
        weights = self.weights(maps, channels // group, *taps)
        return self.Conv(data, weights, self.weights(maps), group=group, **attributes)

    def deconv(self, data, channels, maps, *taps, group=1, **attributes):
        weights = self.weights(channels, maps // group, *taps)
        return self.ConvTranspose(data, weights, self.weights(maps), group=group, **attributes)

    def batch_norm(self, data, channels):
        scale, shift, mean = (self.weights(channels) for _ in range(3))
        return self.BatchNormalization(data, scale, shift, mean, self.weights(channels) ** 2 + 0.5)

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)

        def add(*inputs, outputs=1, name=None, **attributes):
            number = next(self._numbers)
            name = name or f"{op_type}{number}"
            results = [f"{name}:{place}" for place in range(outputs)]
            self.nodes.append(helper.make_node(op_type, list(map(self._name, inputs)), results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def _name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        array = np.asarray(operand)
        if array.dtype == np.float64 and not isinstance(operand, np.ndarray | np.generic):
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), labels)
            for name, (dtype, labels) in self.inputs.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, results, self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def feeds(self):
        """Random inputs at each distinct one of the min, opt and max shapes."""
        distinct = dict.fromkeys(tuple(bounds[place] for bounds in self.profile.values()) for place in range(3))
        runs = itertools.islice(itertools.cycle(distinct), max(len(distinct), self._runs))
        return [
            {
                name: self._samplers.get(name, self.sample)(shape, self.inputs[name][0])
                for name, shape in zip(self.inputs, shapes, strict=True)
            }
            for shapes in runs
        ]

    def sample(self, shape, dtype=np.float32):
        dtype = np.dtype(dtype)
        if dtype.kind in "biu":
            return self.rng.integers(-5 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 6, shape).astype(dtype)
        return self.rng.standard_normal(shape).astype(dtype)


def reference(model):
    """A function from inputs to the right outputs, by name: onnxruntime's, or for a newer opset ONNX's own."""
    if isinstance(model, onnx.ModelProto) and model.opset_import[0].version > _NEWEST_ONNXRUNTIME_OPSET:
        evaluator = ReferenceEvaluator(model)
        return lambda inputs: dict(
            zip(evaluator.output_names, map(np.asarray, evaluator.run(None, inputs)), strict=True)
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def relative_error(got, wanted):
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    return np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), 1e-30)


def assert_matches(got, wanted, tolerance):
    """Every element is close, relative to its own size or the tensor's; integers, NaNs and infinities exactly."""
    assert list(got) == list(wanted)
    for name, expected in wanted.items():
        assert (got[name].dtype, got[name].shape) == (expected.dtype, expected.shape), name
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(got[name], expected, err_msg=name)
            continue
        allowed = max(tolerance, 4e-3) if expected.dtype == np.float16 else tolerance
        actual, expected = got[name].astype(np.float64), expected.astype(np.float64)
        finite = expected[np.isfinite(expected)]
        scale = np.sqrt(np.mean(finite**2)) if finite.size else 0
        np.testing.assert_allclose(actual, expected, rtol=allowed, atol=allowed * scale, err_msg=name)


def small_network(batch=(1, 2, 4)):
    """A convolutional classifier with a dynamic batch, for tests that need any one engine."""
    net = Net()
    image = net.input(("batch", *batch), 3, 12, 12, name="image")
    features = net.Relu(net.conv(image, 3, 16, 3, 3, pads=[1] * 4, name="stem"), name="stem_relu")
    features = net.Add(net.conv(features, 16, 16, 3, 3, pads=[1] * 4, name="body"), features, name="skip")
    pooled = net.Flatten(net.GlobalAveragePool(features, name="pool"))
    return net, net.model(net.Gemm(pooled, net.weights(5, 16), net.weights(5), transB=1, name="scores"))
