"""The GPU benchmarks, which `python -m benchmarks.gpu` runs."""
