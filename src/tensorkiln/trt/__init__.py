"""TensorRT 10's Python API, over tensorkiln."""
