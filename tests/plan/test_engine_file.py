"""The engine file: its layout, its checks, and the arena that it plans."""

import itertools
import json
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkiln as tk
from tensorkiln.plan import memory
from tensorkiln.plan.archive import check_destination, read_engine
from tensorkiln.plan.schema import FORMAT_VERSION
from tests.support import targets
from tests.support.fake_driver import FakeDriver
from tests.support.onnx_models import assert_matches, small_network
from tests.support.paths import FORMATS

pytestmark = pytest.mark.usefixtures("lasting_compilers")

NET, MODEL = small_network()
IMAGE = NET.sample((2, 3, 12, 12))


@pytest.fixture(scope="module")
def engine():
    return targets.build_on("cpu", MODEL, shapes=NET.profile)


@pytest.fixture
def path(engine, tmp_path):
    engine.save(tmp_path / "model.engine")
    return tmp_path / "model.engine"


def rewrite_plan(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    plan = json.loads(members["plan.json"])
    change(plan)
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in (members | {"plan.json": json.dumps(plan)}).items():
            archive.writestr(name, contents)


def test_it_is_an_uncompressed_zip_with_aligned_members(engine, path):
    contents = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert archive.namelist() == [
            "plan.json",
            f"kernels/{engine.device.replace(':', '-')}.bin",
            "weights.bin",
            "extras/recipes/index.json",
            "extras/recipes/values.bin",
        ]
        for member in archive.infolist():
            start = member.header_offset + 30 + sum(struct.unpack_from("<HH", contents, member.header_offset + 26))
            assert (member.compress_type, start % 256) == (zipfile.ZIP_STORED, 0)


def test_loading_and_saving_changes_nothing(engine, path):
    loaded = tk.load(path)
    loaded.save(path.with_name("copy"))
    assert path.with_name("copy").read_bytes() == path.read_bytes()
    assert_matches(loaded.run({"image": IMAGE}), engine.run({"image": IMAGE}), 0)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_sample_of_each_format_version_still_runs(version):
    with np.load(FORMATS / "sample.npz") as sample:
        outputs = tk.load(FORMATS / f"version-{version}-avx2.zip").run({"image": sample["image"]})
        assert_matches(outputs, {"scores:0": sample["scores"]}, 2e-5)
    assert read_engine(FORMATS / f"version-{version}-sm_90.zip").plan.programs[0].target.name == "sm_90"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda plan: plan.update(format_version=FORMAT_VERSION + 1), "Upgrade tensorkiln"),
        (lambda plan: plan.update(programs=[]), "it has no program"),
        (lambda plan: plan.update(precision=3), "expected str"),
        (lambda plan: plan["programs"][0].update(arena_bytes=256), "outside the arena"),
        (lambda plan: plan["programs"][0]["entries"][0].update(offset=1 << 30), "code that does not exist"),
        (lambda plan: plan["programs"][0]["steps"][0].update(grid=-1), "a size that does not exist"),
        (lambda plan: plan["programs"][0]["steps"][0].update(step="jump"), "is damaged"),
    ],
)
def test_a_plan_is_checked_even_when_its_checksum_is_right(change, cause, path):
    rewrite_plan(path, change)
    with pytest.raises(tk.EngineError, match=cause):
        tk.load(path)


def test_other_files_are_told_apart(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    with pytest.raises(tk.EngineError, match="It may be an ONNX model"):
        tk.load(tmp_path / "model.onnx")
    with pytest.raises(tk.EngineError, match="no such file"):
        tk.load(tmp_path / "absent")


def test_a_failed_save_leaves_the_earlier_file_and_no_other(engine, path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(tk.EngineError, match="no space left"):
        engine.save(path)
    assert [(item.name, item.read_bytes()) for item in path.parent.iterdir()] == [("model.engine", b"earlier")]


def test_a_new_file_gets_the_permissions_of_the_umask(engine, path):
    earlier = os.umask(0o027)
    try:
        engine.save(path.with_name("new"))
    finally:
        assert os.umask(earlier) == 0o027
    assert path.with_name("new").stat().st_mode & 0o777 == 0o640


def test_saving_writes_through_a_link_and_keeps_permissions(engine, path):
    contents, link = path.read_bytes(), path.with_name("link")
    path.write_bytes(b"earlier")
    path.chmod(0o640)
    link.symlink_to(path)
    engine.save(link)
    assert (link.is_symlink(), path.read_bytes(), path.stat().st_mode & 0o777) == (True, contents, 0o640)


def test_a_loop_of_links_is_refused_before_a_build(tmp_path):
    (tmp_path / "one").symlink_to(tmp_path / "other")
    (tmp_path / "other").symlink_to(tmp_path / "one")
    with pytest.raises(tk.EngineError, match="symbolic link"):
        check_destination(tmp_path / "one")


@settings(derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 12), st.integers(0, 5)), max_size=25))
def test_blocks_that_are_alive_together_never_overlap(lives):
    blocks = [memory.Block(size, first, first + length) for size, first, length in lives]
    offsets, arena_bytes = memory.plan_arena(blocks)
    assert arena_bytes >= memory.peak_live_bytes(blocks)
    assert all(offset + block.bytes <= arena_bytes for block, offset in zip(blocks, offsets, strict=True))
    for (one, start), (other, other_start) in itertools.combinations(zip(blocks, offsets, strict=True), 2):
        if one.first <= other.last and other.first <= one.last:
            assert start + one.bytes <= other_start or other_start + other.bytes <= start


def test_residuals_leave_room_between_them_for_transformed_tiles():
    blocks = []
    for step in range(0, 15, 5):
        lives = [(16, 0, 5), (4, 1, 2), (9, 2, 3), (9, 3, 4), (4, 4, 5)]
        blocks += [memory.Block(size << 10, step + first, step + last) for size, first, last in lives]
    assert memory.plan_arena(blocks)[1] <= 1.12 * memory.peak_live_bytes(blocks)


def test_a_lazy_load_needs_the_device_only_to_run(install_driver):
    install_driver(FakeDriver(capabilities=()))
    engine = pickle.loads(pickle.dumps(tk.load(FORMATS / "version-1-sm_90.zip", lazy=True)))
    assert engine.inspect()["kernels"]
    with pytest.raises(tk.DeviceError):
        engine.context()
