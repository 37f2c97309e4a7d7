"""The cache of code and timings is private to its owner, and limited in size."""

import os

import pytest

from tensorkiln import disk_cache
from tensorkiln.backends.code import Binary
from tensorkiln.tuning import cache
from tensorkiln.tuning.cache import TuningCache

CODE = Binary(b"code" * 2000, 32, 0)


@pytest.fixture
def folder(tmp_path):
    TuningCache(tmp_path).keep_binary("first", CODE)
    return tmp_path / "code-1"


def test_a_folder_that_others_could_read_is_kept_and_closed(folder):
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o755)
    own = TuningCache(folder.parent)
    own.keep_binary("second", CODE)
    assert own.binary("first") == own.binary("second") == CODE
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_nothing_that_others_could_have_written_is_used(folder, mode):
    folder.chmod(mode)
    own = TuningCache(folder.parent)
    assert own.binary("first") is None
    own.keep_binary("second", CODE)
    assert (own.binary("first"), own.binary("second")) == (None, CODE)
    assert folder.stat().st_mode & 0o7777 == 0o700


def test_another_users_folder_is_left_alone_with_one_warning(folder, monkeypatch, caplog):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    own = TuningCache(folder.parent)
    assert own.binary("first") is None
    own.keep_binary("second", CODE)
    own.keep_binary("third", CODE)
    assert ["another user owns it" in record.getMessage() for record in caplog.records] == [True]
    assert [path.name for path in folder.iterdir()] == ["first"]


def test_the_least_recently_used_entries_are_evicted(folder, monkeypatch):
    monkeypatch.setitem(cache.LIMITS_BYTES, "code-1", 20_000)
    own = TuningCache(folder.parent)
    own.keep_binary("second", CODE)
    (folder / ".stray.tmp").write_bytes(b"of a killed build")
    for modified_s, name in enumerate((".stray.tmp", "first", "second")):
        os.utime(folder / name, (modified_s, modified_s))
    assert own.binary("first") == CODE
    own.keep_binary("third", CODE)
    assert sorted(path.name for path in folder.iterdir()) == ["first", "third"]


def test_adding_an_entry_seldom_scans_the_folder(folder, monkeypatch):
    scans = []
    monkeypatch.setattr(disk_cache, "entries_of", lambda scanned: scans.append(scanned) or ())
    own = TuningCache(folder.parent)
    for number in range(100):
        own.keep_binary(str(number), CODE)
    assert len(scans) < 5  # 0.01 are expected.
