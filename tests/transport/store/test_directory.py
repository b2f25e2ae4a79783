"""The directory store on a disk that fails, and after a writer that died."""

import errno
import os

import pytest

from farflung.schema.errors import UnavailableError
from farflung.transport.store.interface import QUICK
from farflung.transport.urls import open_store


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def files(root):
    return sorted(path.name for path in root.rglob("*") if path.is_file())


def test_a_full_disk_leaves_the_old_object_and_no_scraps(tmp_path, monkeypatch):
    store = open_store(tmp_path, QUICK)
    store.put("key", b"old")
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(UnavailableError, match="check the disk"):
        store.put("key", b"new")
    assert (store.get("key", 3), files(tmp_path)) == (b"old", ["key"])


def test_a_file_system_without_hard_links_fails_the_probe(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    assert not open_store(tmp_path).honours_create_only("probe")


def test_a_dead_writers_file_is_never_listed_and_is_swept_once_old(tmp_path):
    store = open_store(tmp_path)
    store.put("key", b"x")
    for name in ("fresh", "old"):
        (tmp_path / ".staging" / name).touch()
    os.utime(tmp_path / ".staging" / "old", (0, 0))
    store.sweep(older_than_s=3600)
    assert [entry.key for entry in store.entries("")] == ["key"]
    assert files(tmp_path) == ["fresh", "key"]


def test_reading_creates_nothing(tmp_path):
    store = open_store(tmp_path / "absent")
    assert (store.exists("key"), store.entries("")) == (False, [])
    assert list(tmp_path.iterdir()) == []
