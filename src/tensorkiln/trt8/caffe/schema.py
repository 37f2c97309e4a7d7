"""The part of Caffe's protobuf schema that inference needs, with the fields that common forks add.

A field is `name:type`, and then `*` if it repeats, `=default`, and `@number`. Only the binary files need numbers.
"""

from __future__ import annotations

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_WINDOW = "pad_h:uint32 pad_w:uint32 kernel_h:uint32 kernel_w:uint32 stride_h:uint32 stride_w:uint32"
_PARAMETERS = {
    "batch_norm_param": "use_global_stats:bool=true eps:float=1e-5 scale_bias:bool",
    "bias_param": "axis:int32=1 num_axes:int32=1",
    "clip_param": "min:float max:float",
    "concat_param": "axis:int32 concat_dim:uint32=1",
    "convolution_param": f"""num_output:uint32 bias_term:bool=true group:uint32=1 axis:int32=1 {_WINDOW}
        pad:uint32* kernel_size:uint32* stride:uint32* dilation:uint32*""",
    "crop_param": "axis:int32=2 offset:uint32*",
    "detection_output_param": """num_classes:uint32 share_location:bool=true background_label_id:int32
        nms_param:nms_param code_type:CodeType variance_encoded_in_target:bool keep_top_k:int32=-1
        confidence_threshold:float=-inf clip:bool""",
    "dropout_param": "dropout_ratio:float=0.5 scale_train:bool=true",
    "eltwise_param": "operation:EltwiseOp coeff:float*",
    "elu_param": "alpha:float=1",
    "flatten_param": "axis:int32=1 end_axis:int32=-1",
    "inner_product_param": "num_output:uint32 bias_term:bool=true axis:int32=1 transpose:bool",
    "input_param": "shape:BlobShape*",
    "lrn_param": "local_size:uint32=5 alpha:float=1 beta:float=0.75 k:float=1 norm_region:NormRegion",
    "norm_param": "across_spatial:bool=true channel_shared:bool=true eps:float=1e-10",
    "permute_param": "order:uint32*",
    "pooling_param": f"""pool:PoolMethod global_pooling:bool pad:uint32 kernel_size:uint32 stride:uint32=1 {_WINDOW}
        round_mode:RoundMode ceil_mode:bool=true torch_pooling:bool""",
    "power_param": "power:float=1 scale:float=1 shift:float",
    "prelu_param": "channel_shared:bool",
    "prior_box_param": """min_size:double* max_size:double* aspect_ratio:double* flip:bool=true clip:bool
        variance:double* offset:double=0.5 img_size:uint32 img_h:uint32 img_w:uint32
        step:double step_h:double step_w:double""",
    "reduction_param": "operation:ReductionOp axis:int32 coeff:float=1",
    "region_proposal_param": """prenms_top:uint32 nms_max_out:uint32 iou_threshold:float min_box_size:float
        feature_stride:uint32 anchor_ratio:float* anchor_scale:float*""",
    "relu_param": "negative_slope:float",
    "reshape_param": "shape:BlobShape axis:int32 num_axes:int32=-1",
    "roi_pooling_param": "pooled_h:uint32 pooled_w:uint32 spatial_scale:float=1",
    "scale_param": "axis:int32=1 num_axes:int32=1 bias_term:bool",
    "slice_param": "axis:int32 slice_dim:uint32=1 slice_point:uint32*",
    "softmax_param": "axis:int32=1",
}
_LAYER = "name:string bottom:string* top:string* include:NetStateRule* exclude:NetStateRule* " + " ".join(
    f"{name}:{name}" for name in _PARAMETERS
)
_MESSAGES = {
    **_PARAMETERS,
    "nms_param": "nms_threshold:float=0.3 top_k:int32=-1 eta:float=1",
    "Net": "input:string* input_shape:BlobShape* input_dim:int32* state:NetState layer:Layer* layers:V1Layer*",
    "NetState": "level:int32 stage:string*",
    "NetStateRule": "phase:Phase min_level:int32 max_level:int32 stage:string* not_stage:string*",
    "Layer": f"type:string {_LAYER}",
    "V1Layer": f"type:V1Type {_LAYER}",
    "Weights": "layer:LayerWeights*@100 layers:V1LayerWeights*@2",
    "LayerWeights": "name:bytes@1 blobs:Blob*@7",
    "V1LayerWeights": "name:bytes@4 blobs:Blob*@6",
    # Packed numbers have the encoding of bytes, and as bytes they need no Python object each.
    "Blob": """num:int32@1 channels:int32@2 height:int32@3 width:int32@4 data:bytes*@5 shape:BlobShape@7
        double_data:bytes*@8 raw_data_type:int32@10 raw_data:bytes@12""",
    "BlobShape": "dim:int64*@1",
}
_ENUMS = {
    "CodeType": "CORNER CENTER_SIZE CORNER_SIZE",
    "EltwiseOp": "SUM PROD MAX",
    "NormRegion": "ACROSS_CHANNELS WITHIN_CHANNEL",
    "Phase": "TEST TRAIN",
    "PoolMethod": "MAX AVE STOCHASTIC",
    "ReductionOp": "SUM ASUM SUMSQ MEAN",
    "RoundMode": "CEIL FLOOR",
    "V1Type": """NONE ABSVAL ACCURACY ARGMAX BNLL CONCAT CONTRASTIVE_LOSS CONVOLUTION CROP DATA DECONVOLUTION DROPOUT
        DUMMY_DATA ELTWISE EUCLIDEAN_LOSS EXP FLATTEN HDF5_DATA HDF5_OUTPUT HINGE_LOSS IM2COL IMAGE_DATA INFOGAIN_LOSS
        INNER_PRODUCT LRN MEMORY_DATA MULTINOMIAL_LOGISTIC_LOSS MVN POOLING POWER RELU SIGMOID
        SIGMOID_CROSS_ENTROPY_LOSS SILENCE SLICE SOFTMAX SOFTMAX_LOSS SPLIT TANH THRESHOLD WINDOW_DATA""",
}
"""The first member is the default. The numbers are not Caffe's, as text has only the names."""

HARMLESS = re.compile(
    r"""\w*(filler|engine|_math|_override|_algo_seeker) | (default_)?(forward|backward)_type
    | name | phase | param | blobs_lr | weight_decay | blob_share_mode | loss_weight | propagate_down | force_backward
    | debug(_info)? | global_grad_scale | reduce_buckets | force_nd_im2col | stable_prod_grad | random_seed
    | moving_average_fraction | visualize(_threshold)? | save_file | anchor_(ratio|scale)_count
    | (accuracy|argmax|(\w+_)?(data|loss)|exp|log|mvn|save_output|sigmoid|tanh|threshold|transform)_param""",
    re.VERBOSE,
)
"""The fields outside this schema that change no result: those for training, logs, kernels or other layers."""


def _file() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe")
    for name, members in _ENUMS.items():
        enum = file.message_type.add(name=name).enum_type.add(name="Member")
        for number, member in enumerate(members.split()):
            enum.value.add(name=member, number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for place, text in enumerate(fields.split(), 1):
            own, kind, star, default, number = re.findall(r"(\w+):(\w+)(\*?)=?([^@]*)@?(\d*)", text)[0]
            field = message.field.add(name=own, number=int(number or place), default_value=default or None)
            field.label = field.LABEL_REPEATED if star else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".caffe.{kind}"
            elif kind in _ENUMS:
                field.type, field.type_name = field.TYPE_ENUM, f".caffe.{kind}.Member"
            else:
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    return file


_pool = descriptor_pool.DescriptorPool()
_pool.Add(_file())


def new(name: str) -> Any:
    """An empty message."""
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"caffe.{name}"))()


def member(message: Any, field: str) -> str:
    """The name of an enumeration's value."""
    return str(message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name)
