"""Asking a server, through tritonclient and by hand."""

import contextlib
import http.client

import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

PATIENCE_S = 240


def connect(endpoint):
    return triton.InferenceServerClient(endpoint, connection_timeout=PATIENCE_S, network_timeout=PATIENCE_S)


def infer(endpoint, inputs, *, model="model", binary=True, names=("y", "twice")):
    tensors = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in inputs.items()
    ]
    with connect(endpoint) as client:
        result = client.infer(model, tensors, outputs=[triton.InferRequestedOutput(name, binary) for name in names])
    return {name: result.as_numpy(name) for name in names}


def fetch(endpoint, path, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection(endpoint, timeout=PATIENCE_S)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(endpoint, name):
    lines = fetch(endpoint, "/metrics")[1].splitlines()
    return sum(
        float(line.split()[-1]) for line in lines if line.startswith((f"tensorkiln_{name} ", f"tensorkiln_{name}{{"))
    )
