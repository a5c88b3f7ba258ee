"""The disk cache gives back what it was given, or nothing."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gocunets_py.backends import cache
from gocunets_py.backends.cache import DiskCache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    path = tmp_path / "odd ?name#"
    monkeypatch.setattr(cache, "cache_folder", lambda: path)
    return path


def test_entries_outlive_their_writer_and_belong_to_one_context():
    assert DiskCache("sm_90", 13).get("kernel") is None
    DiskCache("sm_90", 13).put("kernel", b"old")
    DiskCache("sm_90", 13).put("kernel", b"\0new")
    assert DiskCache("sm_90", 13).get("kernel") == b"\0new"
    assert DiskCache("sm_90", 13).get("other") is None
    assert DiskCache("sm_90", 12).get("kernel") is None


@pytest.mark.parametrize("damage", ["x'00'", "'text'", "NULL", "substr(data, 1, 3)"])
def test_a_damaged_entry_is_a_miss(folder, damage):
    DiskCache().put("kernel", b"machine code")
    (path,) = folder.iterdir()
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"UPDATE entries SET data = {damage}")
    assert DiskCache().get("kernel") is None


@pytest.mark.parametrize("damage", [lambda data: b"junk" * 999, lambda data: data[:5000], lambda data: b""])
def test_a_damaged_file_is_a_miss_and_then_mends(folder, damage):
    DiskCache().put("kernel", bytes(50_000))
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert DiskCache().get("kernel") is None
    DiskCache().put("kernel", b"again")
    assert DiskCache().get("kernel") == b"again"


def test_a_folder_that_cannot_be_made_is_a_miss(folder):
    folder.write_text("a file is in the way")
    DiskCache().put("kernel", b"code")
    assert DiskCache().get("kernel") is None


def test_writers_at_the_same_time_lose_nothing():
    keys = [str(number) for number in range(60)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda key: DiskCache().put(key, key.encode()), keys))
    assert [DiskCache().get(key) for key in keys] == [key.encode() for key in keys]
