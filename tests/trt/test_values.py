"""Types, shapes, weights, enumerations and loggers behave as TensorRT's do."""

import re

import numpy as np
import pytest

import tensorkiln.trt as trt
import tensorkiln.trt8 as trt8


@pytest.mark.parametrize("api", [trt, trt8])
def test_every_public_name_is_there(api):
    assert all(getattr(api, name) is not None for name in api.__all__)
    assert not hasattr(api, "IRocket")


def test_enumerations():
    assert (str(trt.float32), trt.float16.itemsize, int(trt.int64)) == ("DataType.FLOAT", 2, 8)
    assert trt.Logger.ERROR < trt.Logger.WARNING <= trt.ILogger.Severity.WARNING
    assert trt.ActivationType.RELU != trt.LayerType.CONVOLUTION
    assert (int(trt.BuilderFlag.TF32), int(trt8.BuilderFlag.TF32)) == (6, 7)
    assert trt.DataType.__members__["HALF"] is trt8.float16
    assert trt.nptype(trt.bool) is np.bool_
    with pytest.raises(TypeError):
        trt.nptype(trt.bfloat16)


def test_shapes():
    shape = trt.Dims([1, 2, 3])
    shape[0] = -1
    assert (repr(shape), shape[1:], shape[-1], trt.volume(shape)) == ("(-1, 2, 3)", (2, 3), 3, -6)
    assert shape == [-1, 2, 3] == trt.Dims3(-1, 2, 3) != (1, 2)
    assert (trt.DimsHW(w=5, h=4).h, trt.Dims4(), trt.Dims(), trt.Dims((7,))) == (4, (0,) * 4, (), (7,))
    with pytest.raises(ValueError, match="at most 8"):
        trt.Dims([1] * 9)
    with pytest.raises(IndexError):
        shape[3]


def test_weights_are_used_in_place():
    array = np.zeros((2, 3), np.float16)
    both = [trt.Weights(array), trt.Weights(trt.float16, array.ctypes.data, 6)]
    array += 1
    assert [(own.dtype, own.size, own.nbytes, own.numpy().sum()) for own in both] == [(trt.float16, 6, 12, 6)] * 2
    assert (trt.Weights().size, trt.Weights(trt.int32).dtype) == (0, trt.int32)
    with pytest.raises(ValueError, match="contiguous"):
        trt.Weights(array.T)


def test_the_logger_prints_from_its_least_severity(capsys):
    with trt.Logger(trt.Logger.WARNING) as logger:
        logger.log(trt.Logger.INFO, "quiet")
        logger.log(trt.ILogger.Severity.ERROR, "loud")
    assert re.fullmatch(r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d] \[TRT] \[E] loud\n", capsys.readouterr().out)
