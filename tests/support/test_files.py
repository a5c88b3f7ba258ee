import errno
import os
import stat

import pytest

from gocunets_py.support.files import cache_folder, write_atomically


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_new_file_gets_its_folders_and_follows_the_umask(tmp_path):
    target = tmp_path / "a" / "b" / ("n" * 255)
    umask = os.umask(0o027)
    try:
        write_atomically(str(target), b"new")
    finally:
        os.umask(umask)
    assert (target.read_bytes(), mode(target)) == (b"new", 0o640)
    assert list(target.parent.iterdir()) == [target]


def test_replacing_follows_a_link_and_keeps_the_mode(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_bytes(b"old and long")
    real.chmod(0o604)
    link.symlink_to("real")
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert (real.read_bytes(), mode(real)) == (b"new", 0o604)


def test_the_data_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    target, synced = tmp_path / "file", []

    def record(descriptor):
        status = os.fstat(descriptor)
        synced.append(("folder" if stat.S_ISDIR(status.st_mode) else status.st_size, target.exists()))

    monkeypatch.setattr(os, "fsync", record)
    write_atomically(target, b"new")
    assert synced == [(3, False), ("folder", True)]


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_leaves_only_the_old_file(tmp_path, monkeypatch, step, failure):
    target = tmp_path / "file"
    target.write_bytes(b"old")

    def fail(*_):
        raise failure

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(failure)) as caught:
        write_atomically(target, b"new")
    assert target.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [target]
    if isinstance(failure, OSError):
        assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(target))


@pytest.mark.parametrize("name", ["folder", "pipe", "file/below"])
def test_what_cannot_be_a_regular_file_is_refused_by_name(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError) as caught:
        write_atomically(tmp_path / name, b"new")
    assert caught.value.filename == str(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["file", "folder", "pipe"]


def test_the_cache_is_in_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "gocunets_py"
