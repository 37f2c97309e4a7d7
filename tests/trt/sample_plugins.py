"""Plugins of both versions, written as TensorRT's users write them, over host pointers."""

import ctypes
import json

import numpy as np

import tensorkiln.trt as trt

FLOAT32, INT32, CHAR = trt.PluginFieldType.FLOAT32, trt.PluginFieldType.INT32, trt.PluginFieldType.CHAR


def at(pointer, shape, dtype):
    dtype = np.dtype(trt.nptype(dtype))
    return np.frombuffer((ctypes.c_char * (trt.volume(shape) * dtype.itemsize)).from_address(pointer), dtype).reshape(
        tuple(shape)
    )


class WrapPad(trt.IPluginV2DynamicExt):
    """Pads the last dimension with its other end, by way of the workspace. It only takes float32."""

    def __init__(self, width, events):
        trt.IPluginV2DynamicExt.__init__(self)
        self.plugin_type, self.plugin_version, self.plugin_namespace, self.num_outputs = "WrapPad", "1", "", 1
        self.width, self.events = width, events

    def get_output_datatype(self, index, input_types):
        return input_types[0]

    def get_output_dimensions(self, output_index, inputs, builder):
        shape = trt.DimsExprs(inputs[0])
        shape[len(shape) - 1] = builder.operation(trt.DimensionOperation.SUM, shape[-1], builder.constant(self.width))
        return shape

    def supports_format_combination(self, pos, in_out, num_inputs):
        return in_out[pos].format == trt.TensorFormat.LINEAR and in_out[pos].type == trt.float32

    def configure_plugin(self, inputs, outputs):
        self.events.append(("configure", tuple(inputs[0].desc.dims), tuple(inputs[0].min), tuple(outputs[0].max)))

    def get_workspace_size(self, inputs, outputs):
        return trt.volume(inputs[0].dims) * 4

    def initialize(self):
        self.events.append("initialize")

    def terminate(self):
        self.events.append("terminate")

    def serialize(self):
        return json.dumps(self.width)

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        self.events.append(("enqueue", inputs[0], outputs[0], stream))
        source, spare = (at(pointer, input_desc[0].dims, trt.float32) for pointer in (inputs[0], workspace))
        spare[...] = source
        at(outputs[0], output_desc[0].dims, trt.float32)[...] = np.concatenate([source, spare[..., : self.width]], -1)

    def clone(self):
        return type(self)(self.width, self.events)


class WrapPadCreator(trt.IPluginCreator):
    def __init__(self):
        trt.IPluginCreator.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = "WrapPad", "1", ""
        self.field_names = trt.PluginFieldCollection([trt.PluginField("width", np.array([]), INT32)])
        self.events, self.kind = [], WrapPad

    def create_plugin(self, name, fc):
        return self.kind(int(fc[0].data[0]), self.events)

    def deserialize_plugin(self, name, data):
        return self.kind(json.loads(data.decode()), self.events)


class Version3(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    def __init__(self, fields=(), events=None):
        trt.IPluginV3.__init__(self)
        trt.IPluginV3OneCore.__init__(self)
        trt.IPluginV3OneBuild.__init__(self)
        trt.IPluginV3OneRuntime.__init__(self)
        self.plugin_name, self.plugin_version, self.plugin_namespace = type(self).__name__, "2", "tests"
        self.fields, self.events = list(fields), [] if events is None else events

    def get_capability_interface(self, type):
        return self

    def supports_format_combination(self, pos, in_out, num_inputs):
        return in_out[pos].desc.format == trt.TensorFormat.LINEAR

    def get_fields_to_serialize(self):
        return trt.PluginFieldCollection(self.fields)

    def attach_to_context(self, context):
        return self.clone()

    def clone(self):
        return type(self)(self.fields, self.events)


class Above(Version3):
    """Gives the rows whose first number is above a threshold, and how many there are."""

    num_outputs = 2

    def get_output_data_types(self, input_types):
        return [input_types[0], trt.int32]

    def get_output_shapes(self, inputs, shape_inputs, builder):
        rows, width = inputs[0]
        half = builder.operation(trt.DimensionOperation.CEIL_DIV, rows, builder.constant(2))
        shapes = [trt.DimsExprs(2), trt.DimsExprs(0)]
        shapes[0][0], shapes[0][1] = width, builder.declare_size_tensor(1, half, rows)
        return shapes

    def get_valid_tactics(self):
        return [7, 9]

    def set_tactic(self, tactic):
        self.events.append(("tactic", tactic))

    def on_shape_change(self, inputs, outputs):
        self.events.append(("shapes", tuple(inputs[0].dims), tuple(outputs[0].dims)))

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        rows = at(inputs[0], input_desc[0].dims, input_desc[0].type)
        kept = rows[rows[:, 0] > next(field.data[0] for field in self.fields if field.name == "threshold")].T
        at(outputs[0], kept.shape, output_desc[0].type)[...] = kept
        at(outputs[1], (), trt.int32)[...] = kept.shape[1]


class Refill(Version3):
    """Repeats its input to fill the shape that its shape input holds. It counts its runs into the result."""

    num_outputs, runs = 1, 0

    def get_output_data_types(self, input_types):
        return list(input_types)

    def get_output_shapes(self, inputs, shape_inputs, builder):
        return [trt.DimsExprs(shape_inputs[0])]

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        (source,) = (at(pointer, desc.dims, desc.type) for pointer, desc in zip(inputs, input_desc, strict=True))
        target = at(outputs[0], output_desc[0].dims, output_desc[0].type)
        target[...] = np.resize(source, target.shape) + self.runs
        self.runs += 1


class Version3Creator(trt.IPluginCreatorV3One):
    def __init__(self, kind, **field_types):
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_version = kind.__name__, "2"
        self.field_names = trt.PluginFieldCollection(
            [trt.PluginField(key, b"", own) for key, own in field_types.items()]
        )
        self.kind, self.events = kind, []

    def create_plugin(self, name, fc, phase):
        self.events.append((phase.name, name, {field.name: field.data.tolist() for field in fc}))
        return self.kind(fc, self.events)
