"""Building from PyTorch modules, and running under torch.compile."""

import concurrent.futures
import ctypes
import gc
import logging
import os
import re
import runpy
import subprocess
import sys
import weakref

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.paths import ROOT

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
compiling = pytest.importorskip("tensorkiln.pytorch.compiling")

nn = torch.nn


@pytest.fixture(autouse=True)
def inference(caplog, lasting_compilers):
    caplog.set_level(logging.INFO, "tensorkiln")
    torch.manual_seed(0)
    torch.compiler.reset()
    compiling._warn_once.cache_clear()
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def compiled(tmp_path):
    def make(function, dynamic=None, **options):
        options = {"optimization_level": 0, "tf32": False, "cache_dir": tmp_path} | options
        return torch.compile(function, backend="tensorkiln", dynamic=dynamic, options=options)

    return make


@pytest.fixture
def said(caplog):
    """Counts of the engines built and loaded, and the warnings."""

    def so_far():
        records = [record for record in caplog.records if record.name.startswith("tensorkiln")]
        counts = [sum(record.message.startswith(word) for record in records) for word in ("Built an", "Loaded the")]
        return *counts, [record.message for record in records if record.levelno >= logging.WARNING]

    return so_far


def close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def build(module, example_inputs, **options):
    return tk.build(module, example_inputs=example_inputs, device="cpu", optimization_level=0, **options)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 8)

    def forward(self, ids, extra, scale=1.0):
        x = self.words(ids)
        x = nn.functional.scaled_dot_product_attention(x, x, x, extra["mask"][:, None] > 0) * scale
        return {"embedding": x, "ids": ids, "nothing": None, "parts": (x[:, 0], x)}


def test_a_module_builds_with_named_ports_and_dynamic_shapes():
    module, one = Scorer(), torch.ones(1, 3, dtype=torch.int64)
    shape = [(1, 1), (1, 4), (4, 9)]
    engine = build(
        module, {"ids": one, "extra": {"mask": one}, "scale": 2.0}, shapes={"ids": shape, "extra_mask": shape}
    )
    assert [port.name for port in engine.outputs] == ["embedding", "ids_", "parts_0", "parts_1"]
    for size in ((1, 1), (3, 9)):
        ids, mask = torch.randint(20, size), (torch.arange(size[1]) < 5).long().expand(size)
        got = engine.run({"ids": ids, "extra_mask": mask})
        wanted = module(ids, {"mask": mask}, 2.0)
        close([torch.from_numpy(array) for array in got.values()], [wanted["embedding"], ids, *wanted["parts"]])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + 1 if x.shape[0] != 7 else x, r"another path for 'x' \[7, 2\].* at .*test_pytorch.py:\d+"),
        (lambda x: x + 1 if x.shape[0] > 1 else x, r"another path for 'x' \[1, 2\]"),
        (lambda x: x * len(x) if len(x) != 7 else x, "Axis 0 of 'x' can't vary"),
        (lambda x: sum(x[row] for row in range(len(x))), "Axis 0 of 'x' can't vary"),
        (lambda x: x if x.sum() > 0 else -x, r"torch.export can't trace it.*, at .*test_pytorch.py:\d+ in <lambda>"),
        (lambda x: (x, "label"), "'output_1' is a str"),
        (lambda x: (x.t() * 2).as_strided((2,), (1,)), "as_strided on a tensor that is permuted"),
        (lambda x: (x * 2)[1:].as_strided((2,), (1,), 1), "as_strided on a tensor that is permuted or part"),
        (nn.Dropout(), r"random numbers in aten.dropout.*eval\(\)"),
        (nn.BatchNorm1d(2), r"changes its own 'function.*eval\(\)"),
    ],
)
def test_a_module_that_would_give_other_answers_is_refused(function, message):
    with pytest.raises(tk.ModelError, match=message):
        build(Function(function), torch.ones(3, 2), shapes={"x": [(1, 2), (3, 2), (9, 2)]})


def test_a_branch_on_data_is_refused_in_one_message_whose_way_out_works(compiled, capfd):
    def function(x):
        return x + 1 if x.sum() > 0 else x - 1

    with pytest.raises(tk.ModelError, match=r"depends on a tensor's values.*torch\.compile"):
        build(Function(function), torch.ones(3, 2))
    assert not capfd.readouterr().err
    for x in (torch.ones(3, 2), -torch.ones(3, 2)):
        close(compiled(function)(x), function(x))


@pytest.mark.parametrize(("example", "cause"), [(([[1.0, 2.0]],), "not list"), (torch.ones(3, 5), "3x5 and 2x2")])
def test_examples_that_the_module_fails_on_are_blamed(example, cause):
    module = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(tk.BuildError, match=f"fails on its example_inputs in PyTorch too.*{cause}"):
        build(module, example)


def test_a_failed_trace_leaves_the_module_as_it_was():
    module = nn.Sequential(nn.BatchNorm1d(2), Function(lambda x: x if x.sum() > 0 else -x))
    with pytest.raises(tk.ModelError, match="depends on a tensor's values"):
        build(module, torch.randn(3, 2))
    assert (module[0].num_batches_tracked.item(), module[0].running_mean.tolist()) == (0, [0, 0])


class PaddedToStride(nn.Module):
    def __init__(self, *, persistent=False, step=0):
        super().__init__()
        self.conv, self.step = nn.Conv1d(1, 2, 4, 4), step
        self.register_buffer("stride", torch.tensor(4), persistent=persistent)

    def forward(self, x):
        padding = -x.shape[-1] % self.stride
        if self.step:
            self.stride += self.step
        return self.conv(nn.functional.pad(x, (0, padding), mode="reflect") if padding > 0 else x)


def test_sizes_may_follow_from_a_buffer_that_never_changes():
    module, x = PaddedToStride(), torch.randn(2, 1, 9)
    engine = build(module, x, shapes={"x": [(1, 1, 9), (2, 1, 9), (4, 1, 9)]})
    x = torch.randn(3, 1, 9)
    close(torch.from_numpy(engine.run({"x": x})["output"]), module(x))
    for changing in (PaddedToStride(persistent=True), PaddedToStride(step=4)):
        with pytest.raises(tk.ModelError, match="depends on a tensor's values"):
            build(changing, x)
        assert changing.stride.item() == 4


class Counting(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count, self.linear = count, nn.Linear(2, 3)

    def forward(self, x):
        return {"rows": self.linear(x)[: self.count(x)]}


@pytest.mark.parametrize("count", [lambda x: len(x) // 2, lambda x: int(x.shape[0] // 2)])
def test_a_size_varies_through_int_and_len(count):
    module = Counting(count)
    engine = build(module, torch.ones(6, 2), shapes={"x": [(4, 2), (6, 2), (20, 2)]})
    assert engine.inputs[0].shape == ("x[0]", 2)
    module.linear.bias.data += 1
    engine.refit(module.state_dict())
    for x in (torch.randn(5, 2), torch.randn(20, 2)):
        close(torch.from_numpy(engine.run({"x": x})["rows"]), module(x)["rows"])


class Masked(nn.Module):
    """Like transformers' models, it would broadcast a mask of one row, which its trace does not."""

    def forward(self, x, mask):
        return x * (mask if not torch.compiler.is_exporting() else mask[torch.arange(x.shape[0])])


def test_sizes_with_one_range_are_held_equal_if_the_trace_needs_that():
    shapes = {"*": [(1, 2), (3, 2), (9, 2)]}
    engine = build(Masked(), (torch.ones(3, 2), torch.ones(3, 2)), shapes=shapes)
    for x in (torch.randn(1, 2), torch.randn(9, 2)):
        close(torch.from_numpy(engine.run({"x": x, "mask": x})["output"]), x * x)
    with pytest.raises(tk.ShapeError, match=r"mask.shape\[0\] must equal x.shape\[0\]"):
        engine.run({"x": x, "mask": x[:1]})


def test_a_module_with_a_path_for_multiples_takes_those_sizes():
    module = Function(lambda x: x + 1 if x.shape[0] % 4 == 0 else x)
    engine = build(module, torch.ones(8, 2), shapes={"x": [(4, 2), (8, 2), (20, 2)]})
    assert (engine.run({"x": torch.ones(12, 2)})["output"] == 2).all()
    with pytest.raises(tk.ShapeError, match=r"x.shape\[0\] a multiple of 4"):
        engine.run({"x": torch.ones(6, 2)})
    with pytest.raises(tk.ModelError, match=r"Give min, opt and max shapes with x.shape\[0\] a multiple of 4"):
        build(module, torch.ones(8, 2), shapes={"x": [(4, 2), (8, 2), (21, 2)]})


@pytest.mark.parametrize(
    ("model", "example", "shapes", "message"),
    [
        (nn.ReLU(), None, None, "needs example_inputs"),
        (nn.ReLU(), (np.ones(2),), None, "'input' is a NumPy array"),
        (nn.ReLU(), {"x": torch.ones(2)}, None, r"don't fit forward\(input\)"),
        (nn.ReLU(), torch.ones(2), {"x": (2,)}, "'x', which is not an input.*'input'"),
        (nn.ReLU(), torch.ones(2), {"input": (2, 2)}, "does not fit input 'input'"),
        (torch.relu, torch.ones(2), None, "are for a torch.nn.Module"),
    ],
)
def test_wrong_examples_are_explained(model, example, shapes, message):
    with pytest.raises(tk.BuildError, match=message):
        build(model, example, shapes=shapes)


def test_results_keep_their_structure_strides_and_aliases(device, compiled, said):
    def function(x, extra):
        y = (x * extra["scale"]).relu().transpose(0, 1)
        return {"y": y, "views": [y[1:], x[1]], "rows": x.shape[0] * 2, "none": None, "sum": (y.sum() > 0,)}

    fast = compiled(function, dynamic=True)
    for rows in (4, 6):
        x, extra = torch.randn(rows + 1, 3, device=device)[1:], {"scale": torch.randn(6, device=device)[::2]}
        got = fast(x, extra)
        torch.testing.assert_close(got, function(x, extra), check_stride=True)
        assert [view.data_ptr() for view in got["views"]] == [got["y"][1:].data_ptr(), x[1].data_ptr()]
    assert said() == (1, 0, [])


def test_results_that_overlap_share_their_memory(device, compiled, said):
    def function(x):
        y = x * 2
        return y[:-1], y[1:]

    fast = compiled(function, dynamic=True)
    for rows in (4, 6):
        x = torch.randn(rows, 3, device=device)
        got, wanted = fast(x), function(x)
        for first, _ in (got, wanted):
            first.add_(1)
        close(got, wanted)
    assert said() == (1, 0, [])


def test_as_strided_reads_memory_as_torch_does(compiled, said):
    def function(x):
        return x.as_strided((2, 2), (1, 2)) + 1

    fast = compiled(function, dynamic=False)
    for x in (torch.randn(4, 4), torch.randn(4, 4).t(), torch.randn(4, 8)[:, ::2]):
        close(fast(x), function(x))
    built, _, (warning,) = said()
    assert built == 1
    assert "calls as_strided" in warning


def test_new_shapes_seldom_need_a_build(device, compiled, said):
    module = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)).eval().to(device)
    fast = compiled(module)
    inputs = [torch.randn(batch, 2, 5, 5, device=device) for batch in (*range(2, 33), 2, 3)]
    with torch.backends.cudnn.flags(allow_tf32=False):
        close(list(map(fast, inputs)), list(map(module, inputs)))
    assert said() == (3, 0, [])


def test_an_engine_takes_only_shapes_that_its_operators_were_converted_for(compiled):
    def function(x):
        return nn.functional.adaptive_avg_pool2d(x, 2).squeeze(1)

    fast = compiled(function, dynamic=True)
    for height in (8, 10, 5):
        x = torch.randn(1, 3, height, 4)
        close(fast(x), function(x))


def test_python_numbers_are_never_stale(compiled, said):
    fast, x = compiled(lambda x, scale, shift: x * scale + shift, dynamic=True), torch.randn(3)
    for scale, shift in ((0.5, 4), (1.5, 4), (1.5, 5), (0.5, 4)):
        close(fast(x, scale, shift), x * scale + shift)
    assert said() == (3, 0, [])


def test_changed_weights_are_never_stale(device, compiled, said):
    module, x = nn.Linear(4, 4).to(device), torch.randn(2, 4, device=device)
    fast = compiled(module)
    changes = (
        lambda: None,
        lambda: module.weight.data[1].add_(1),
        lambda: setattr(module.weight, "data", torch.randn_like(module.weight)),
        *[lambda: module.weight.mul_(2)] * 3,
    )
    for change in changes:
        change()
        close(fast(x), module(x))
    built, _, (warning,) = said()
    assert built == 4
    assert "weight' keep changing" in warning


def test_engines_are_cached_by_weights_graph_and_options(compiled, said, tmp_path):
    module, x = nn.Linear(4, 4), torch.randn(2, 4)
    first = {name: tensor.clone() for name, tensor in module.state_dict().items()}

    def check(function, **options):
        torch.compiler.reset()
        close(compiled(function, **options)(x), function(x))
        return said()[:2]

    assert [check(module), check(module)] == [(1, 0), (1, 1)]
    (entry,) = (tmp_path / "engines-1").iterdir()
    assert check(module, workspace=1 << 20) == (2, 1)
    assert [check(lambda x, row=row: x + torch.tensor(row)) for row in ([1.0], [2.0])] == [(3, 1), (4, 1)]
    module.load_state_dict(nn.Linear(4, 4).state_dict())
    assert check(module) == (5, 1)
    module.load_state_dict(first)
    assert check(module) == (5, 2)
    entry.write_bytes(entry.read_bytes()[:100])
    assert check(module) == (6, 2)


def test_modules_that_share_a_graph_keep_their_own_weights(compiled, said):
    modules, x = [nn.Linear(4, 4), nn.Linear(4, 4)], torch.randn(2, 4)
    fast = compiled(lambda module, x: module(x))
    close([fast(module, x) for module in modules], [module(x) for module in modules])
    jobs = [(modules[turn % 2], torch.randn(2, 4)) for turn in range(200)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        got = list(pool.map(torch.no_grad()(lambda job: fast(*job)), jobs))
    close(got, [module(x) for module, x in jobs])
    assert said() == (2, 0, [])
    storage = weakref.ref(modules[0].weight.untyped_storage())
    del modules, jobs
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("kind", ["plain", "inference", "numpy", "shared"])
def test_every_watch_sees_a_write(kind):
    from tensorkiln.pytorch import weights

    with torch.inference_mode(kind == "inference"):
        tensor = torch.from_numpy(np.ones(5000, np.float32)) if kind == "numpy" else torch.ones(5000)
        tensors = [(tensor.share_memory_() if kind == "shared" else tensor)[8:]]
        address, watches = tensors[0].data_ptr(), [weights.Watch(lambda: None) for _ in range(2)]
        for _ in range(2):
            for watch in watches:
                assert not watch.is_current(tensors)
                watch.update(tensors, weights.exposed(tensors))
                assert watch.digests == [weights.digest(tensors[0])]
                assert weights.address(tensors[0]) == weights._address_by_storage(tensors[0]) == address
                assert watch.is_current(tensors)
            tensor.data.mul_(1.1)


def lend(kind, weight, folder):
    """Gives a function that changes one element, by a way that torch can't see."""
    if kind == "mapped":
        torch.save(weight.data, folder / "weight")
        weight.data = torch.load(folder / "weight", mmap=True)
    elif kind == "borrowed":
        weight.data = torch.from_numpy(weight.detach().numpy().copy())
    elif kind == "shared":
        weight.share_memory_()
    if kind in ("numpy", "dlpack"):
        array = weight.detach().numpy() if kind == "numpy" else np.from_dlpack(weight.detach())
        assert array.ctypes.data == weight.data_ptr()
    else:
        array = None
    element = ctypes.c_float.from_address(weight.data_ptr() + 4 * 1234)
    return lambda holding=array: setattr(element, "value", element.value + 1)


@pytest.mark.parametrize("kind", ["numpy", "dlpack", "borrowed", "mapped", "shared"])
def test_one_changed_element_is_noticed_in_memory_that_is_not_torchs_alone(kind, compiled, said, tmp_path):
    module, x = nn.Linear(50, 50), torch.ones(1, 50)
    fast, change = compiled(module), lend(kind, module.weight, tmp_path)
    close(fast(x), module(x))
    change()
    close([fast(x), fast(x)], [module(x)] * 2)
    built, _, (warning,) = said()
    assert built == 2
    assert re.search("weight' are read for changes.*clone", warning)


def test_a_weight_that_is_lent_later_is_never_stale(compiled, said, tmp_path):
    module, x = nn.Linear(50, 50), torch.ones(1, 50)
    fast = compiled(module)
    fast(x)
    change = lend("numpy", module.weight, tmp_path)
    for _ in range(2):
        close(fast(x), module(x))
        change()
    assert said()[0] == 2


@pytest.mark.gpu
def test_a_weight_that_a_cuda_graph_writes_is_never_stale(compiled):
    module, x = nn.Linear(4, 4).cuda(), torch.ones(1, 4, device="cuda")
    fast, graph = compiled(module), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        module.weight.add_(1)
    for _ in range(3):
        close(fast(x), module(x))
        graph.replay()


def test_weights_that_only_torch_holds_are_not_exposed():
    from tensorkiln.pytorch import weights

    module = nn.BatchNorm1d(4)
    module.running_mean.numpy().mean()
    held = module.weight.detach(), module.bias[1:], module.running_var[1:], module.running_var.detach()
    assert weights.exposed([*module.parameters(), *module.buffers(), held[2]]) == {}


def test_the_cache_is_private_and_keeps_what_was_used_last(compiled, said, tmp_path):
    folder, x = tmp_path / "engines-1", torch.ones(1, 128)
    folder.mkdir()
    folder.chmod(0o755)
    modules = [nn.Linear(128, 128) for _ in range(3)]

    def check(module, limit_bytes):
        torch.compiler.reset()
        close(compiled(module, cache_limit=limit_bytes)(x), module(x))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= limit_bytes
        return said()[:2]

    check(modules[0], 1 << 30)
    (entry,) = folder.iterdir()
    assert [path.stat().st_mode & 0o777 for path in (folder, entry)] == [0o700, 0o600]
    room_for_two = entry.stat().st_size * 5 // 2
    counts = [check(modules[at], room_for_two) for at in (1, 0, 2, 0, 1)]
    assert counts == [(2, 0), (2, 1), (3, 1), (3, 2), (4, 2)]
    assert check(modules[2], 0) == (5, 2)


def test_another_users_cache_is_not_used(compiled, said, monkeypatch):
    module, x = nn.Linear(4, 4), torch.ones(1, 4)
    compiled(module)(x)
    torch.compiler.reset()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    close(compiled(module)(x), module(x))
    built, loaded, (of_code, of_engine) = said()
    assert (built, loaded) == (2, 0)
    assert "another user owns it" in of_code
    assert "Another user owns it" in of_engine


@pytest.fixture
def tf32_switches():
    yield
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.fp32_precision = True, "none"


@pytest.mark.parametrize(
    ("matmul", "tf32", "wanted"),
    [("none", None, ["fp32", "tf32"]), ("tf32", None, ["tf32"] * 2), ("none", True, ["tf32"] * 2)],
)
def test_a_module_is_built_with_torchs_tf32(matmul, tf32, wanted, tf32_switches):
    pytest.importorskip("triton")
    torch.backends.cuda.matmul.fp32_precision = matmul
    module, x = nn.Sequential(nn.Conv1d(32, 32, 3), nn.ReLU(), nn.Linear(32, 32)), torch.ones(1, 32, 34)
    engine = tk.build(module, example_inputs=x, device="sm_80", optimization_level=0, tf32=tf32)
    kernels = [kernel for kernel in engine.inspect()["kernels"] if not kernel["tactic"].startswith("loops")]
    assert sorted(kernel["precision"] for kernel in kernels) == wanted


def test_tf32_follows_each_of_torchs_switches(compiled, monkeypatch, tf32_switches):
    from tensorkiln.pytorch import engines

    module, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(3, 3)), torch.ones(1, 2, 3)
    for option, is_open in ((None, True), (True, False), (False, False)):
        assert (engines.EngineFactory({"tf32": option}).switches(torch.device("cuda")) is not None) == is_open
    # The CPU has no TF32, but its builds take the same options.
    monkeypatch.setattr(engines.EngineFactory, "switches", lambda *_: engines.Switches.now())
    fast, asked = compiled(module), []
    monkeypatch.setattr(tk, "build", lambda model, build=tk.build, **how: asked.append(how) or build(model, **how))
    for conv, matmul in (("tf32", "ieee"), ("ieee", "ieee"), ("ieee", "tf32"), ("tf32", "tf32")):
        torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision = conv, matmul
        close(fast(x), module(x))
        assert torch.backends.cudnn.conv.fp32_precision == conv
    found = [
        (how["tf32"], [name.split("_")[1] for name in how["layer_precisions"]]) for how in asked if "shapes" in how
    ]
    assert found == [(True, ["MatMul"]), (False, []), (True, ["conv1d"]), (True, [])]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.special.bessel_j0(x) * 2, "bessel_j0"),
        (lambda x: x + torch.rand_like(x), "random numbers"),
        (lambda x: torch.view_as_complex(x * 2), "complex"),
    ],
)
def test_other_graphs_run_in_torch_with_one_warning(function, reason, compiled, said):
    fast = compiled(function)
    for rows in (2, 2, 3):
        outcomes = []
        for own in (fast, function):
            torch.manual_seed(rows)
            x = torch.randn(rows, 2)
            outcomes.append((own(x), x))
        close(*outcomes)
    built, _, (warning,) = said()
    assert built == 0
    assert re.search(rf"test_pytorch.py:\d+ runs in torch.*{reason}", warning)


def test_running_statistics_are_left_to_torch(compiled, said):
    (mine, theirs), x = (nn.InstanceNorm1d(3, track_running_stats=True) for _ in range(2)), torch.randn(4, 3, 5)
    close((compiled(nn.Sequential(mine))(x), mine.state_dict()), (theirs(x), theirs.state_dict()))
    assert "running statistics" in said()[2][0]


def test_a_module_is_refitted_from_its_state_dict():
    def make():
        module = nn.Sequential(nn.Embedding(70, 64), nn.BatchNorm1d(64), nn.Linear(64, 70)).eval().bfloat16()
        module[2].weight, module[1].running_mean = module[0].weight, torch.randn(64).bfloat16()
        return module

    ids, other = torch.arange(5), make()
    engine = build(make(), ids)
    assert {"0.weight", "1.running_var", "2.bias"} < {own.name for own in engine.weights}
    engine.refit(other.state_dict())
    got = torch.from_numpy(engine.run({"input": ids})["output"].astype(np.float32))
    torch.testing.assert_close(got, other.float()(ids), rtol=2e-2, atol=0.2)
    with pytest.raises(tk.InputError, match="one weight with several names"):
        engine.refit({"0.weight": torch.zeros(70, 64), "2.weight": torch.ones(70, 64)})


def test_training_runs_in_torch(compiled, said):
    module, x = nn.Linear(4, 1), torch.randn(1, 4)
    with torch.enable_grad():
        compiled(module)(x).sum().backward()
    close(module.weight.grad, x)
    (warning,) = said()[2]
    assert "needs gradients" in warning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {}}, "'shapes' is not one of"),
        ({"precision": "int8"}, "calibration"),
        ({"precision": 3}, "Choose"),
        ({"optimization_level": 9}, "from 0 to 5"),
        ({"tactic_sources": "-none"}, "'none'"),
        ({"workspace": "1M"}, "number of bytes"),
        ({"cache_limit": -1}, "number of bytes"),
    ],
)
def test_wrong_options_are_errors(options, message, compiled):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        compiled(lambda x: x + 1, **options)(torch.ones(1))


@pytest.mark.gpu
def test_runs_are_ordered_on_the_current_stream_and_can_be_captured(compiled, said):
    module, x = nn.Linear(64, 64).cuda(), torch.zeros(8, 64, device="cuda")
    fast, stream = compiled(module), torch.cuda.Stream()
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            torch.cuda._sleep(20_000_000)
            got = fast(x.normal_()).clone()
            close(got, module(x))
    fast(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = fast(x)
    x.normal_()
    graph.replay()
    close(got, module(x))
    assert said() == (1, 0, [])


def test_the_manual(tmp_path, monkeypatch, said):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL):
        if "from_pretrained" not in code:  # That is among the tests of pretrained models.
            exec(code, names)
    wanted = names["model"](names["x"])
    for got in (names["y"], torch.from_dlpack(names["outputs"]["output"])):
        torch.testing.assert_close(got, wanted, rtol=1e-2, atol=1e-2)
    assert sum(said()[:2]) == 1


def test_the_example(capsys, said):
    runpy.run_path(str(ROOT / "examples/pytorch_module.py"), run_name="__main__")
    errors = re.findall(r"differs from eager by (\S+)", capsys.readouterr().out)
    assert len(errors) == 3
    assert max(map(float, errors)) < 1e-2
    assert sum(said()[:2]) == 1


def test_torch_is_imported_only_for_a_module():
    model = ROOT / "tests/data/cases/clip-after-dense/model.onnx"
    code = "import sys, tensorkiln as tk; tk.build(sys.argv[1], device='cpu', optimization_level=0).context(); "
    result = subprocess.run(
        [sys.executable, "-c", code + "print(*sys.modules)", model], capture_output=True, check=True
    )
    assert b"torch" not in result.stdout.split()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_arguments_and_buffers_are_changed_in_place(mode, device, compiled, said):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros((), device=device))

        def forward(self, x, y):
            before = x.sum()
            self.count += 1
            x[1:].mul_(y)
            return before * self.count, x

    fast, eager = compiled(Counter()), Counter()
    with mode():
        mine, y = torch.randn(3, 8, device=device), torch.randn(4, device=device)
        theirs = mine.clone()
        for _ in range(3):
            got = fast(mine[:, ::2], y)
            close((got, mine, fast.count), (eager(theirs[:, ::2], y), theirs, eager.count))
            assert got[1].data_ptr() == mine.data_ptr()
    assert said() == (1, 0, [])


def test_a_change_in_place_counts_as_a_write_and_reaches_overlapping_arguments(compiled, said):
    def function(x, y):
        x += 1
        return y * 2

    fast, x = compiled(function), torch.zeros(4)
    copy, version = torch._lazy_clone(x), x._version
    fast(x, torch.zeros(4))
    assert (x.tolist(), copy.tolist(), x._version > version) == ([1] * 4, [0] * 4, True)
    whole = torch.zeros(6)
    assert fast(whole[:4], whole[2:]).tolist() == [2, 2, 0, 0]
    built, _, (warning,) = said()
    assert built == 1
    assert "shares memory with another" in warning


def with_cpu_numbers(x, length, scale):
    moved = length.to(x.device)
    return (x + moved.add_(2)) * scale, moved


@pytest.mark.gpu
def test_numbers_on_the_cpu_are_inputs_of_an_engine_on_a_gpu(compiled, said):
    function, x = compiled(with_cpu_numbers), torch.randn(3, 5, device="cuda")
    for length, scale in ((0, 0.5), (7, -3.0)):
        numbers = torch.tensor(length), torch.tensor(scale)
        close(function(x, *numbers), with_cpu_numbers(x, *numbers))
        assert numbers[0] == length
    assert said() == (1, 0, [])


def graph_on_a_fake_gpu(function, *numbers):
    found = []

    def backend(module, _):
        found.append(compiling.Graph(module))
        return module.forward

    with torch._subclasses.FakeTensorMode() as fake:
        torch.compile(function, backend=backend)(torch.empty(3, 5, device="cuda"), *map(fake.from_tensor, numbers))
    return found[0]


def test_only_numbers_that_are_just_read_may_be_on_the_cpu():
    graph = graph_on_a_fake_gpu(with_cpu_numbers, torch.tensor(0), torch.tensor(0.5))
    assert (graph.device.type, sorted(graph.names[at] for at in graph.host_scalars)) == ("cuda", ["length", "scale"])
    for function in (lambda x, length: x + length.add_(1), lambda x, length: (x + 1, length + 1)):
        with pytest.raises(RuntimeError, match="tensors are on cpu and cuda"):
            graph_on_a_fake_gpu(function, torch.tensor(0))


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generation_takes_one_engine_for_the_prompt_and_one_for_the_tokens(cache, device, compiled, said, monkeypatch):
    pytest.importorskip("transformers")
    from tests.language.support import tiny

    model, ids = tiny("llama").to(device), torch.tensor([[0, 0, 5, 6, 7], [9, 8, 7, 6, 5]], device=device)
    options = {"max_new_tokens": 36, "min_new_tokens": 36, "cache_implementation": cache, "disable_compile": True}
    wanted = model.generate(ids, attention_mask=ids > 0, **options)
    engines, contexts = [], compiling.Contexts
    monkeypatch.setattr(compiling, "Contexts", lambda engine: (engines.append(engine), contexts(engine))[1])
    model.forward = compiled(model.forward)
    assert model.generate(ids, attention_mask=ids > 0, **options).tolist() == wanted.tolist()
    assert said() == (2, 0, [])
    if cache == "static":  # Neither the keys nor the values are copied.
        assert len(engines[-1]._load().tables[0].shareable) == 2
