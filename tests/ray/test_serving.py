"""The HTTP server, with an engine in this process in place of replicas."""

import ast
import asyncio
import contextlib
import json
import multiprocessing
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("ray")
pytest.importorskip("tritonclient.http")

import ml_dtypes
import numpy as np
import onnx
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import tensorkiln as tk
from tensorkiln.ray.runner import Runner
from tensorkiln.ray.serving import listener, protocol
from tensorkiln.ray.serving.offloading import Offloader
from tensorkiln.ray.serving.protocol import HEADER_LENGTH
from tensorkiln.ray.serving.routes import Limits, Routes
from tensorkiln.ray.signature import Signature
from tests.ray import client, engines, trap
from tests.ray.waiting import wait_until

INFER = "/v2/models/model/infer"


class Server:
    """Its one replica works only while `gate` is set, and dies of a fatal value."""

    slots = running = 1

    def __init__(self, engine):
        self.signature = Signature(engine, None, vouched=engine is engines.scaler())
        self.runner, self.batches, self.gate = Runner(engine, self.signature), [], threading.Event()
        self.gate.set()

    async def send(self, requests):
        self.batches.append(len(requests))
        await asyncio.to_thread(self.gate.wait)
        if any(trap.FATAL in request.get("x", ()) for request in requests):
            raise tk.Error("A replica failed.")
        return self.runner.run(requests)

    async def count_running(self):
        return self.running

    def hold(self, pool, requests, **options):
        """Send them in order, while the replica is busy with the first."""
        self.gate.clear()
        self.batches.clear()
        answers = []
        for request in requests:
            answers.append(pool.submit(client.infer, self.endpoint, request, **options))
            wait_until(lambda: self.batches and client.metric(self.endpoint, "queued_requests") == len(answers))
        return answers


@contextlib.contextmanager
def serving(engine, request_bytes=1 << 16, **others):
    server, offloader = Server(engine), Offloader()
    models = {name: (own.signature, own) for name, own in {"model": server, **others}.items()}
    routes = Routes(models, Limits(request_bytes, 6), offloader)
    http = listener.http_server(routes.application())
    with contextlib.closing(offloader), listener.listen("127.0.0.1", 0) as bound, ThreadPoolExecutor(1) as thread:
        server.connections = http.server_state.connections
        server.endpoint = f"127.0.0.1:{bound.getsockname()[1]}"
        thread.submit(http.run, [bound])
        try:
            yield server
        finally:
            server.gate.set()
            http.should_exit = True


@pytest.fixture(scope="module")
def server():
    with serving(engines.scaler()) as server:
        yield server


def test_health_and_metadata(server, monkeypatch):
    with client.connect(server.endpoint) as own:
        assert own.is_server_live()
        assert own.is_server_ready()
        assert own.is_model_ready("model", "1")
        assert not own.is_model_ready("other")
        assert not own.is_model_ready("model", "2")
        assert own.get_server_metadata()["extensions"] == ["binary_tensor_data", "model_configuration"]
        assert own.get_model_metadata("model")["inputs"] == [
            {"name": "x", "datatype": "FP32", "shape": [-1, 2, 3]},
            {"name": "k", "datatype": "INT32", "shape": [-1]},
        ]
        monkeypatch.setattr(server, "running", 0)
        assert own.is_server_live()
        assert not own.is_server_ready()


def test_a_batched_models_configuration_leaves_out_the_batch(server):
    with client.connect(server.endpoint) as own:
        config = own.get_model_config("model", "1")
        with pytest.raises(InferenceServerException, match=r"\[404\] This server has only 'model'"):
            own.get_model_config("other")
    assert config["max_batch_size"] == server.signature.room(engines.numbered(1)) > 1
    assert config["input"][0] == {"name": "x", "data_type": "TYPE_FP32", "dims": [2, 3], "format": "FORMAT_NONE"}
    assert config["output"][1] == {"name": "twice", "data_type": "TYPE_INT32", "dims": []}
    assert config["parameters"] == {}


def test_each_model_has_its_own_configuration_queue_and_readiness():
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]> g (float[1,2] a) => (b) { b = Neg(a) }')
    onnx.helper.set_model_props(model, metadata := {"names": "{0: 'cat \N{CAT}'}", "stride": "32"})
    other = Server(tk.build(model, device="cpu", optimization_level=0))
    with serving(engines.scaler(), other=other) as server, ThreadPoolExecutor(6) as pool:
        held = server.hold(pool, [engines.numbered(number) for number in range(6)])
        answer = client.infer(server.endpoint, {"a": np.float32([[1, 2]])}, model="other", names="b")
        assert answer["b"].tolist() == [[-1, -2]]
        server.gate.set()
        engines.assert_scaled(held[5].result(), engines.numbered(5))
        assert 'requests_total{code="200",model="other"} 1' in client.fetch(server.endpoint, "/metrics")[1]
        other.running = 0
        with client.connect(server.endpoint) as own:
            config = own.get_model_config("other")
            assert (own.is_server_ready(), own.is_model_ready("model")) == (False, True)
            states = {entry["name"]: entry["state"] for entry in own.get_model_repository_index()}
    assert states == {"model": "READY", "other": "UNAVAILABLE"}
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [1, 2])
    assert ast.literal_eval(config["parameters"]["metadata"]["string_value"]) == metadata


def test_binary_and_json_tensors_mix_and_the_id_comes_back(server):
    inputs = engines.numbered(3, rows=2)
    x = triton.InferInput("x", [2, 2, 3], "FP32").set_data_from_numpy(inputs["x"])
    k = triton.InferInput("k", [2], "INT32").set_data_from_numpy(inputs["k"], binary_data=False)
    mixed = [triton.InferRequestedOutput("twice", binary_data=False), triton.InferRequestedOutput("y")]
    with client.connect(server.endpoint) as own:
        for outputs in (None, mixed):
            result = own.infer("model", [k, x], outputs=outputs, request_id="mine")
            assert result.get_response()["id"] == "mine"
            engines.assert_scaled({name: result.as_numpy(name) for name in ("y", "twice")}, inputs)


def test_other_types_keep_every_bit():
    text = """main (uint64[2] a, bool[2] b, float16[2] c, bfloat16[2] d)
        => (uint64[2] p, bool[2] q, float16[2] r, bfloat16[2] s) {
        p = Identity(a)  q = Identity(b)  r = Identity(c)  s = Identity(d)
    }"""
    values = [[2**64 - 1, 1], [True, False], [0.1, 65504], [1.5, -3e38]]
    types = [np.uint64, np.bool_, np.float16, ml_dtypes.bfloat16]
    inputs = {name: np.array(own, dtype) for name, own, dtype in zip("abcd", values, types, strict=True)}
    entries = [
        {"name": name, "datatype": datatype, "shape": [2], "data": own}
        for name, datatype, own in zip("abcd", ["UINT64", "BOOL", "FP16", "BF16"], values, strict=True)
    ]
    expected = [array.tolist() for array in inputs.values()]
    with serving(engines.build(text)) as server:
        assert [each.tolist() for each in client.infer(server.endpoint, inputs, names="pqrs").values()] == expected
        reply = json.loads(client.fetch(server.endpoint, INFER, json.dumps({"inputs": entries}))[1])
        assert [output["data"] for output in reply["outputs"]] == expected


def test_a_float_among_large_integers_rounds_none_of_them():
    signature = Signature(engines.build("main (int64[2] x) => (int64[2] y) { y = Neg(x) }"), None)
    sent = json.dumps({"inputs": [{"name": "x", "datatype": "INT64", "shape": [2], "data": [1.0, 2**53 + 1]}]}).encode()
    assert protocol.decode(sent, len(sent), signature).inputs["x"].tolist() == [1, 2**53 + 1]


def test_waiting_requests_are_batched_and_a_full_queue_refuses_more(server):
    requests = [engines.numbered(number, rows) for number, rows in enumerate([1, 3, 4, 2, 1, 1])]
    requests[2]["x"][0] = trap.REFUSED
    refused = client.metric(server.endpoint, 'requests_total{code="429",model="model"}')
    with ThreadPoolExecutor(6) as pool:
        try:
            answers = server.hold(pool, requests)
            with pytest.raises(InferenceServerException, match=r"\[429\].*--max-queue"):
                client.infer(server.endpoint, requests[0])
            assert client.fetch(server.endpoint, "/v2/health/ready")[0] == 200
        finally:
            server.gate.set()
    assert server.batches == [1, 3, 2]
    assert answers[2].exception().status() == "400"
    for place in (0, 1, 3, 4, 5):
        engines.assert_scaled(answers[place].result(), requests[place])
    assert client.metric(server.endpoint, 'requests_total{code="429",model="model"}') == refused + 1


def test_a_request_that_kills_replicas_spares_its_mates(server):
    requests = [engines.numbered(number) for number in range(4)]
    requests[2]["x"][0] = trap.FATAL
    with ThreadPoolExecutor(4) as pool:
        try:
            answers = server.hold(pool, requests)
        finally:
            server.gate.set()
    assert answers[2].exception().status() == "500"
    for place in (0, 1, 3):
        engines.assert_scaled(answers[place].result(), requests[place])


def test_an_index_that_is_out_of_range_fails_only_its_request():
    with serving(engines.embedder()) as server, ThreadPoolExecutor(4) as pool:
        try:
            answers = server.hold(pool, [{"k": np.array([k])} for k in (0, 1, 3, 2)], names="y")
        finally:
            server.gate.set()
        assert answers.pop(2).exception().status() == "400"
        assert [answer.result()["y"].item() for answer in answers] == [10, 20, 30]
        assert server.batches == [1, 3]


def body(x=(), k=(), **others):
    inputs = [
        {"name": "x", "datatype": "FP32", "shape": [1, 2, 3], "data": [0] * 6} | dict(x),
        {"name": "k", "datatype": "INT32", "shape": [1], "data": [1]} | dict(k),
    ]
    return json.dumps({"inputs": inputs} | others).encode()


def with_blob(size, blob):
    header = body(k={"data": None, "parameters": {"binary_data_size": size}})
    return header + blob, {HEADER_LENGTH: len(header)}


BAD_REQUESTS = [
    (b"{", {}, 400, "not JSON"),
    (b"[" * 50000, {}, 400, "recursion"),
    (b"[]", {}, 400, "a JSON object"),
    (b"{}", {}, 400, "must be a list"),
    (b'{"inputs": []}', {}, 400, "also needs the input 'x'"),
    (body(id=5), {}, 400, "a string for any 'id'"),
    (body(k={"name": ["z"]}), {}, 400, "no input named"),
    (body(k={"name": "x"}), {}, 400, "given twice"),
    (body(k={"datatype": "INT64"}), {}, 400, "takes INT32"),
    (body(k={"shape": [-1]}), {}, 400, "has shape [-1]"),
    (body(k={"shape": [1, 1]}), {}, 400, "has shape [1, 1]"),
    (body(k={"shape": [1 << 60]}), {}, 400, "don't fill"),
    (body(k={"shape": [2], "data": [1, 2]}), {}, 400, "agree on their first axis"),
    (body({"shape": [0, 2, 3], "data": []}, {"shape": [0], "data": []}), {}, 400, "0 rows, but this engine accepts 1"),
    (body({"shape": [9, 2, 3], "data": [0] * 54}, {"shape": [9], "data": [0] * 9}), {}, 400, "accepts 1 to 8"),
    (body({"shape": [1, 3, 2]}), {}, 400, "size 3 on axis 1"),
    (body({"data": [[1, 2, 3], [4]]}), {}, 400, "a list of numbers"),
    (body(k={"data": ["1"]}), {}, 400, "numbers that INT32 holds"),
    (body(k={"data": [1 << 40]}), {}, 400, "INT32 holds"),
    (body(k={"data": [1.5]}), {}, 400, "holds 1.5"),
    (body(k={"data": None}), {}, 400, "needs either"),
    (body(outputs=[{"name": "z"}]), {}, 400, "no output named 'z'"),
    (body(outputs=[{"name": "y", "parameters": {"classification": 3}}]), {}, 400, "not supported"),
    (body(parameters=[1]), {}, 400, "must be an object"),
    (body(), {HEADER_LENGTH: "-1"}, 400, "length of the JSON"),
    (*with_blob(4, b"12"), 400, "has 2 left"),
    (*with_blob(8, b"12345678"), 400, "takes 4 bytes"),
    (*with_blob(4, b"12345"), 400, "belong to no input"),
    (body(), {"Content-Encoding": "gzip"}, 415, "compressed"),
    (b" " * 70000, {}, 413, "--max-request-size"),
    ([b" " * 10000] * 7, {}, 413, "over 65,536 bytes"),
]


@pytest.mark.parametrize(("sent", "headers", "code", "message"), BAD_REQUESTS, ids=[bad[3] for bad in BAD_REQUESTS])
def test_a_bad_request_is_told_why(server, sent, headers, code, message):
    status, text = client.fetch(server.endpoint, INFER, sent, headers)
    assert status == code
    assert message in json.loads(text)["error"]
    assert client.fetch(server.endpoint, INFER, body())[0] == 200


@pytest.fixture
def send():
    """Opens a connection, sends some bytes and stalls."""
    with contextlib.ExitStack() as stack:

        def send(server, sent):
            host, port = server.endpoint.split(":")
            connection = stack.enter_context(socket.create_connection((host, int(port)), client.PATIENCE_S))
            connection.sendall(sent)
            return connection

        yield send


def head(length, more=""):
    return f"POST {INFER} HTTP/1.1\r\nHost: here\r\nContent-Length: {length}\r\n{more}\r\n".encode()


def test_stalled_uploads_fill_neither_the_queue_nor_memory(server, send):
    stalled = []
    for count in range(1, 7):
        stalled.append(send(server, head(1 << 16) + b" " * 65000))
        wait_until(lambda count=count: client.metric(server.endpoint, "upload_bytes") == count * 65000)
    assert client.metric(server.endpoint, "queued_requests") == 0
    assert client.fetch(server.endpoint, INFER, body().ljust(9000))[0] == 200
    assert stalled[0].recv(12) == b"HTTP/1.1 408"
    assert client.metric(server.endpoint, "upload_bytes") == 5 * 65000
    stalled[1].sendall(body().ljust(536))
    assert stalled[1].recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("sent", [b"", head(5)[:-9], head(len(body())) + body() + head(5)[:-9]], ids=range(3))
def test_a_connection_whose_headers_stall_is_dropped(server, send, monkeypatch, sent):
    monkeypatch.setattr(listener, "_STALL_S", 0.5)
    with send(server, sent).makefile("rb") as stream:
        assert stream.read().count(b"200 OK") == sent.count(body())


def test_a_request_that_is_being_answered_is_not_dropped(server, send, monkeypatch):
    monkeypatch.setattr(listener, "_STALL_S", 0.5)
    with ThreadPoolExecutor(1) as pool:
        try:
            (answer,) = server.hold(pool, [engines.numbered(1)])
            assert send(server, b"").recv(1) == b""
        finally:
            server.gate.set()
    engines.assert_scaled(answer.result(), engines.numbered(1))


@pytest.fixture(scope="module")
def wide():
    with serving(
        engines.build("main (float[1, n] x) => (float[1, n] y) { y = Neg(x) }", x=[(1, 1), (1, 1), (1, 1 << 23)]),
        1 << 26,
    ) as server:
        yield server


def test_a_response_that_is_never_read_is_dropped(wide, send, monkeypatch):
    monkeypatch.setattr(listener, "_STALL_S", 0.5)
    x = {"name": "x", "datatype": "FP32", "shape": [1, 1 << 23], "parameters": {"binary_data_size": 1 << 25}}
    header = json.dumps({"inputs": [x], "parameters": {"binary_data_output": True}}).encode()
    sent = head(len(header) + (1 << 25), f"{HEADER_LENGTH}: {len(header)}\r\n") + header + bytes(1 << 25)
    assert send(wide, sent).recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: not wide.connections)


def test_large_json_is_read_and_written_in_other_processes_which_are_replaced(wide, monkeypatch):
    x = np.arange(20000, dtype="f")[np.newaxis] + 0.5
    monkeypatch.setattr(protocol, "json", None)  # Only here.
    for _ in range(2):
        np.testing.assert_array_equal(client.infer(wide.endpoint, {"x": x}, binary=False, names="y")["y"], -x)
        for worker in multiprocessing.active_children():
            worker.kill()
    assert client.fetch(wide.endpoint, INFER, b"{" * 40000)[0] == 400


def test_a_port_in_use_is_refused(server):
    with pytest.raises(tk.Error, match=r"address already in use\. Choose another --port"):
        listener.listen("127.0.0.1", int(server.endpoint.partition(":")[2]))
