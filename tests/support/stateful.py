"""Small models with state, and running one beside a reference that is handed its outputs back."""

import numpy as np
from onnx import helper

from tests.support import targets
from tests.support.onnx_models import Net, reference

STATE = {"past*": "present*"}
WIDTH, SIZE = 64, 16


def named(net, name, value):
    net.nodes.append(helper.make_node("Identity", [value], [name]))
    return name


def heads(net, x, count):
    projected = net.MatMul(x, net.weights(count * SIZE, WIDTH).T)
    return net.Transpose(net.Reshape(projected, [0, 0, count, SIZE]), perm=[0, 2, 1, 3])


def joined(net, x):
    return net.MatMul(net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, WIDTH]), net.weights(WIDTH, WIDTH))


def hub_decoder(layers=1, capacity=12, batch=("batch", 1, 1, 2), new=("new", 1, 1, 5)):
    """As exporters write it: caches that grow by Concat, two heads of keys expanded to four, and a causal mask."""
    net, outputs = Net(opset=18), []
    x = net.input(batch, new, WIDTH, name="x")

    def size(value, axis):
        return net.Shape(value, start=axis, end=axis + 1)

    def expanded(cache):
        shape = net.Concat(size(cache, 0), [2, 2], size(cache, 2), [SIZE], axis=0)
        return net.Reshape(net.Expand(net.Unsqueeze(cache, [2]), shape), [0, 4, -1, SIZE])

    for layer in range(layers):
        caches = []
        for part in ("key", "value"):
            past = net.input(
                batch, 2, ("past", 0, capacity // 2, capacity), SIZE, name=f"past_key_values.{layer}.{part}"
            )
            caches.append(net.Concat(past, heads(net, x, 2), axis=2))
            outputs.append(named(net, f"present.{layer}.{part}", caches[-1]))
        start, stop = (net.Squeeze(size(own, 2)) for own in (past, caches[0]))
        seen = net.LessOrEqual(net.Range(0, stop, 1), net.Unsqueeze(net.Range(start, stop, 1), [1]))
        scores = net.MatMul(heads(net, x, 4), net.Mul(net.Transpose(expanded(caches[0]), perm=[0, 1, 3, 2]), 0.25))
        weights = net.Softmax(net.Add(scores, net.Where(seen, 0.0, -np.inf)), axis=-1)
        x = net.Add(x, joined(net, net.MatMul(weights, expanded(caches[1]))))
    return net, net.model(named(net, "y", x), *outputs)


def tokens(net, *counts, batch=1):
    return [{"x": net.sample((batch, count, WIDTH))} for count in counts]


def build(net, model, target="cpu", **options):
    return targets.build_on(target, model, **{"shapes": net.profile, "state": STATE} | options)


def wanted_outputs(engine, model, runs):
    """Those of each run in turn, from a fresh start."""
    run, state, program = reference(model), {}, engine._program
    for tensor in program.state:
        declared = next(own.type.tensor_type for own in model.graph.input if own.name == tensor.input)
        shape = [
            0 if axis == tensor.axis else own.dim_value or len(next(iter(runs[0].values())))
            for axis, own in enumerate(declared.shape.dim)
        ]
        state[tensor.input] = np.zeros(shape, helper.tensor_dtype_to_np_dtype(declared.elem_type))
    results = []
    for inputs in runs:
        results.append(dict(run(inputs | state)))
        state = {tensor.input: results[-1].pop(tensor.output) for tensor in program.state}
    return results


def assert_runs_match(got, wanted, tolerance=1e-4):
    assert len(got) == len(wanted)
    for own, other in zip(got, wanted, strict=True):
        assert own.keys() == other.keys()
        for name, array in other.items():
            np.testing.assert_allclose(own[name], array, rtol=tolerance, atol=tolerance, err_msg=name)


def check(engine, model, runs, context=None, tolerance=1e-4):
    context = context or engine.context()
    assert_runs_match([context.run(own) for own in runs], wanted_outputs(engine, model, runs), tolerance)
    return context
