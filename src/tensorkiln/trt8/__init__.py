"""TensorRT 8.6's Python API, over tensorkiln."""
