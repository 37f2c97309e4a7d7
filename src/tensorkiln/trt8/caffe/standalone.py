"""A Caffe model as one that `tensorkiln build` takes."""

from __future__ import annotations

from pathlib import Path

import onnx

from tensorkiln.errors import ModelError
from tensorkiln.trt.logger import Logger
from tensorkiln.trt8.caffe import reader
from tensorkiln.trt8.caffe.site import Site
from tensorkiln.trt8.caffe.translation import Translation
from tensorkiln.trt8.enums import NetworkDefinitionCreationFlag
from tensorkiln.trt8.network import INetworkDefinition


def weights_file(deploy: str) -> str:
    return str(Path(deploy).with_suffix(".caffemodel"))


def as_model(deploy: str, *, is_batch_dynamic: bool) -> onnx.ModelProto:
    """Its nodes are TensorRT's layers. As in Caffe, the outputs are the blobs that no layer reads, in their ranks."""
    layers, weights = reader.read_deploy(deploy), weights_file(deploy)
    if not Path(weights).exists():
        raise ModelError(f"The weights of {deploy!r} must be beside it, as {weights!r}. Rename or link them.")
    network = INetworkDefinition(Logger(), 1 << NetworkDefinitionCreationFlag.EXPLICIT_BATCH.value)
    translation = Translation(network, reader.read_weights(weights))
    translation.run(layers)
    for name in translation.unread:
        tensor = (blob := translation.blobs[name]).tensor
        if len(blob.shape) > blob.rank:
            tensor = Site(network, name).reshape(blob, blob.rank, (), blob.rank).tensor
            blob.tensor.name, tensor.name = f"{name} (padded)", name
        network.mark_output(tensor)
    for tensor in map(network.get_input, range(network.num_inputs * is_batch_dynamic)):
        tensor.shape = (-1, *tensor.shape[1:])
        tensor.set_dimension_name(0, "batch")
    blueprint = network._blueprint()
    for stored in blueprint.model.graph.initializer:
        stored.CopyFrom(onnx.numpy_helper.from_array(blueprint.weights[stored.name], stored.name))
    return blueprint.model
