"""TensorRT's ONNX parser, which fills a network definition from a model."""

from tensorkiln.trt.parser.errors import ErrorCode, ParserError
from tensorkiln.trt.parser.parser import OnnxParser, OnnxParserFlag
from tensorkiln.trt.parser.refitter import OnnxParserRefitter

__all__ = ["ErrorCode", "OnnxParser", "OnnxParserFlag", "OnnxParserRefitter", "ParserError"]
