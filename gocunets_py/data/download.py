"""Fetching a gzipped file once, checked against its SHA-256."""

import gzip
import hashlib
import zlib
from pathlib import Path

from ..errors import DataError
from ..support.files import write_atomically

_TIMEOUT_SECONDS = 30.0
_CHUNK_BYTES = 1 << 16


def fetch_unzipped(url: str, target: Path, *, size: int, sha256: str) -> None:
    """Make `target` hold the unzipped content of `url`, unless it already does.

    `size` and `sha256` are the content's, because the same data is published under differing gzip headers.
    """
    try:
        if target.exists() and hashlib.sha256(target.read_bytes()).hexdigest() == sha256:
            return
        content = _download(url, size, f"{'Replacing damaged' if target.exists() else 'Downloading'} {target.name}")
        if hashlib.sha256(content).hexdigest() != sha256:
            raise DataError(f"The download of {url} does not have the expected SHA-256, {sha256}.")
        write_atomically(target, content)
    except OSError as error:
        raise DataError(f"Cannot keep a download in '{target}': {error.strerror}.") from error


def _download(url: str, size: int, title: str) -> bytes:
    import http.client
    import urllib.request

    from tqdm import tqdm

    content = bytearray()
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            gzip.GzipFile(fileobj=response) as unzipped,
            tqdm(desc=title, total=size, unit="B", unit_scale=True) as bar,
        ):
            while len(content) <= size and (chunk := unzipped.read(_CHUNK_BYTES)):
                content += chunk
                bar.update(len(chunk))
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise DataError(f"Cannot download {url}: {error}.") from error
    return bytes(content)
