"""Building and running through TensorRT's API, on the CPU, where pointers are host pointers."""

import numpy as np

import tensorkiln.trt as trt
from tensorkiln.trt.values import own_type


class Log(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.records = []

    def log(self, severity, msg):
        self.records.append((severity, msg))

    def text(self, severity):
        return "\n".join(message for own, message in self.records if own == severity)

    errors = property(lambda self: self.text(trt.Logger.ERROR))
    warnings = property(lambda self: self.text(trt.Logger.WARNING))


class Allocator(trt.IOutputAllocator):
    def __init__(self):
        trt.IOutputAllocator.__init__(self)
        self.blocks, self.shapes = {}, {}

    def reallocate_output(self, tensor_name, memory, size, alignment):
        self.blocks[tensor_name] = np.full(size, 0xFF, np.uint8)
        return self.blocks[tensor_name].ctypes.data

    def notify_shape(self, tensor_name, shape):
        self.shapes[tensor_name] = tuple(shape)


def start(api=trt, flags=0):
    """A builder, a network and a configuration that times nothing. `builder.logger` is a `Log`."""
    builder = api.Builder(Log())
    config = builder.create_builder_config()
    config.builder_optimization_level = 0
    return builder, builder.create_network(flags), config


def build(network, shapes=None, values=None, flags=(), api=trt, max_batch_size=None):
    """`shapes` and `values` have each input's min, opt and max. The engine has been serialised and read back."""
    builder = api.Builder(Log())
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.builder_optimization_level = 0
    if max_batch_size:
        builder.max_batch_size = max_batch_size
    for flag in flags:
        config.set_flag(flag)
    for name, bounds in (shapes or {}).items():
        profile.set_shape(name, *bounds)
    for name, bounds in (values or {}).items():
        profile.set_shape_input(name, *bounds)
    config.add_optimization_profile(profile)
    return reloaded(builder, network, config, api)


def reloaded(builder, network, config, api=trt):
    plan = builder.build_serialized_network(network, config)
    assert plan is not None, builder.logger.errors
    engine = api.Runtime(builder.logger).deserialize_cuda_engine(plan)
    assert engine is not None, builder.logger.errors
    return engine


def execute(engine, inputs, context=None):
    """The outputs by name. With an implicit batch, inputs and outputs have it as their first dimension."""
    context, allocator = context or engine.create_execution_context(), Allocator()
    arrays = {name: np.asarray(array, order="C") for name, array in inputs.items()}
    types = {name: own_type(engine.get_tensor_dtype(name)).numpy for name in engine}
    assert {name: array.dtype for name, array in arrays.items()} == {name: types[name] for name in arrays}
    if engine.has_implicit_batch_dimension:
        batch = len(next(iter(arrays.values())))
        outputs = {
            name: np.empty((batch, *engine.get_tensor_shape(name)), types[name])
            for name in engine
            if name not in arrays
        }
        assert context.execute(batch, [(arrays | outputs)[name].ctypes.data for name in engine]), engine._logger.errors
        return outputs
    for name in engine:
        if name in arrays:
            is_set = context.set_input_shape(name, arrays[name].shape)
            assert is_set, engine._logger.errors
            context.set_tensor_address(name, arrays[name].ctypes.data)
        else:
            context.set_output_allocator(name, allocator)
    assert context.execute_async_v3(0), engine._logger.errors
    return {
        name: allocator.blocks[name][: trt.volume(shape) * types[name].itemsize].view(types[name]).reshape(shape)
        for name, shape in allocator.shapes.items()
    }


def run(network, inputs, **options):
    """Builds for the inputs' own shapes, unless given others, and runs once."""
    if network.has_implicit_batch_dimension:
        options.setdefault("max_batch_size", len(next(iter(inputs.values()))))
    else:
        options.setdefault("shapes", {name: [np.shape(array)] * 3 for name, array in inputs.items()})
    return execute(build(network, **options), inputs)
