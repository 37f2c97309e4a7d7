"""The commands as a user runs them, on real Ray clusters."""

import contextlib
import ipaddress
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("ray")
pytest.importorskip("tritonclient.http")

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from tritonclient.utils import InferenceServerException

from tests.ray import client, engines, trap
from tests.ray.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it follows processes by their Linux session")


class Machine:
    """Starts each program in a session of its own, by which all that it starts can be found."""

    def __init__(self, folder, ray_folder):
        self.folder, self.started = folder, []
        self.environment = os.environ | {"RAY_TMPDIR": ray_folder, "HOME": str(folder)}

    def start(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"cwd": self.folder, "env": self.environment, "text": True, "start_new_session": True}
        self.started.append(subprocess.Popen([sys.executable, *map(str, arguments)], **pipes, **options))
        return self.started[-1]

    def tensorkiln(self, line):
        return self.start("-m", "tensorkiln", *line.split(), "--independent-rows", "--plugins", engines.PLUGINS)

    def two_nodes(self):
        self.environment |= {"RAY_AUTH_TOKEN": secrets.token_hex(32), "TRAP_FOLDER": str(self.folder)}
        return last_word(self.start(Path(__file__).with_name("two_nodes.py")))

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(process.pid) in (own.pid for own in self.started) and process.status() != "zombie":
                    found.append(process)
        return found

    def assert_keeps_to_loopback(self):
        own = {process.pid for process in self.processes()}
        sockets = [each for each in psutil.net_connections() if each.pid in own]
        hosts = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
        assert hosts
        assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts), hosts
        # Ray opens this log as it starts the process that asks cloud metadata servers.
        assert not list(Path(self.environment["RAY_TMPDIR"]).glob("ray/session_*/logs/dashboard.*"))


def last_word(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return line.split()[-1].removeprefix("http://")


def finish(process, code):
    output, errors = process.communicate(timeout=client.PATIENCE_S)
    assert process.returncode == code, errors
    assert "Traceback" not in errors
    return output, errors


@pytest.fixture
def machine(tmp_path):
    engines.scaler().save(tmp_path / "model.engine")
    with tempfile.TemporaryDirectory(prefix="tk") as ray_folder:  # The paths of its sockets must be short.
        machine = Machine(tmp_path, ray_folder)
        yield machine
        while left := machine.processes():
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        for process in machine.started:
            with process:
                pass


def test_batch_on_two_nodes_gives_each_row_once_though_a_worker_is_killed(machine):
    rows = [engines.numbered(number) for number in range(150)]
    rows[40]["x"][0, 0, 0], rows[99]["x"][0, 0, 0] = trap.REFUSED, trap.FATAL
    cells = [row["x"].ravel() for row in rows]
    cells[7] = cells[7][:5]
    table = pa.table({"id": [f"row {number}" for number in range(150)], "x": cells, "k": range(150)})
    (machine.folder / "in").mkdir()
    pq.write_table(table[:110], machine.folder / "in/a.parquet", row_group_size=50)
    pq.write_table(table[110:], machine.folder / "in/b.parquet")
    line = f"batch model.engine -i in -o out --address {machine.two_nodes()}"

    output, errors = finish(machine.tensorkiln(line), 1)
    assert output == "Wrote 150 rows to out\n"
    for part in ("2 engines", "Running parts: 10 of 10", "2 of 150 rows are bad", "a.parquet, row 7: Input 'x' has 5"):
        assert part in errors
    assert (machine.folder / "killed").exists()
    assert (machine.folder / "out/_SUCCESS").exists()
    machine.assert_keeps_to_loopback()
    results = pq.read_table(machine.folder / "out").to_pylist()
    assert [result["id"] for result in results] == table["id"].to_pylist()
    assert "an unlucky number" in results[40]["_error"]
    for number, result in enumerate(results):
        if number in (7, 40):
            assert result["y"] is result["twice"] is None
        else:
            outputs = {"y": np.array([result["y"]], "f"), "twice": np.array([result["twice"]], np.int32)}
            engines.assert_scaled(outputs, rows[number])


def test_serve_on_two_nodes_answers_everyone_though_a_replica_is_killed(machine):
    server = machine.tensorkiln(f"serve model.engine --port 0 --address {machine.two_nodes()}")
    endpoint = last_word(server)
    assert client.metric(endpoint, "replicas") == 2

    def ask(number):
        inputs = engines.numbered(number, rows=1 + number % 3)
        if number % 10 == 3:
            inputs["x"][0, 0, 0] = trap.REFUSED
            with pytest.raises(InferenceServerException, match=r"\[400\].*an unlucky number"):
                client.infer(endpoint, inputs)
            return
        if number == 60:
            inputs["x"][0, 0, 0] = trap.FATAL
        engines.assert_scaled(client.infer(endpoint, inputs, binary=number % 2 == 0), inputs)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, range(120)))
    assert (machine.folder / "killed").exists()
    wait_until(lambda: len(list(machine.folder.glob("worker-*"))) == 3 and client.metric(endpoint, "replicas") == 2)
    machine.assert_keeps_to_loopback()
    server.send_signal(signal.SIGTERM)
    finish(server, 0)
    replicas = {int(path.name.removeprefix("worker-")) for path in machine.folder.glob("worker-*")}
    wait_until(lambda: not replicas & {process.pid for process in machine.processes()})


def test_by_default_ray_starts_on_loopback_and_leaves_nothing_behind(machine):
    engines.build("main (float[1] a) => (float[1] b) { b = Neg(a) }").save(machine.folder / "other.engine")
    server = machine.tensorkiln("serve model.engine other.engine --port 0 --threads 1 --workers 1")
    endpoint = last_word(server)
    inputs = engines.numbered(5)
    engines.assert_scaled(client.infer(endpoint, inputs), inputs)
    assert client.infer(endpoint, {"a": np.float32([3])}, model="other", names="b")["b"] == -3
    machine.assert_keeps_to_loopback()
    os.killpg(server.pid, signal.SIGINT)
    assert finish(server, 0) == ("", "Starting 1 engine with 1 CPU thread, for each of model, other\n")
    wait_until(lambda: not machine.processes())
    assert not (machine.folder / ".ray").exists()


def test_ray_gives_each_command_its_gpu(machine):
    def start(line):
        return machine.start(
            Path(__file__).with_name("pretend_gpu.py"),
            *line.split(),
            "--independent-rows",
            "--plugins",
            engines.PLUGINS,
        )

    inputs = engines.numbered(5, rows=40)
    pq.write_table(pa.table({"x": inputs["x"].tolist(), "k": inputs["k"]}), machine.folder / "in.parquet")
    assert "1 engine with a GPU" in finish(start("batch model.engine -i in.parquet -o out"), 0)[1]
    assert pq.read_table(machine.folder / "out")["y"].to_pylist() == (inputs["x"] * 5).tolist()

    server, inputs = start("serve model.engine --port 0"), engines.numbered(5)
    engines.assert_scaled(client.infer(last_word(server), inputs), inputs)
    server.terminate()
    assert finish(server, 0) == ("", "Starting 1 engine with a GPU\n")
