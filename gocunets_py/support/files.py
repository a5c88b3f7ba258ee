"""Writing a file safely, and where cached files live."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

# How network and shared drives say that they lack a call, such as a lock or a folder's sync.
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK)


def cache_folder() -> Path:
    """This package's folder in the user's cache. It may not exist yet."""
    return platformdirs.user_cache_path("gocunets_py")


def write_atomically(path: str | os.PathLike[str], *data: bytes | memoryview) -> None:
    """Replace `path` with all `data`, so that a crash or a failure leaves either the old file or the new one, whole.

    Makes missing folders, follows a symbolic link and keeps an old file's mode. An `OSError` names `path`.
    """
    try:
        _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def _replace(target: Path, data: Sequence[bytes | memoryview]) -> None:
    old_mode = target.stat().st_mode if target.exists() else None
    if old_mode is not None and not stat.S_ISREG(old_mode):
        # A rename would put a file in the place of a device or a pipe.
        raise OSError(errno.EISDIR if stat.S_ISDIR(old_mode) else errno.EINVAL, "Not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    # Not tempfile, whose files ignore the umask.
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if old_mode is not None:
                with _where_supported(errno.EPERM):  # as a drive with no modes answers
                    os.fchmod(file.fileno(), stat.S_IMODE(old_mode))
            file.writelines(data)
            file.flush()
            with _where_supported():
                os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(target.parent)


def sync_folder(path: Path) -> None:
    with _where_supported(errno.EACCES, errno.EBADF):
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def _where_supported(*others: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, *others):
            raise
