"""The bytes that hold a file's voxels, compressed or not."""

import bz2
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isal import igzip_lib, isal_zlib

from atlasfuse.errors import AtlasfuseError

CHUNK = 1 << 18  # bytes at a time: they stay in the processor's cache
MAX_TRAILER = 1 << 24  # bytes that may follow the voxels in a compressed stream, as FreeSurfer's tags do
MAX_DEFLATE_RATIO = 1032
_HEADER_BYTES = 512

_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP),
    "zlib": lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB),
    "bzip2": bz2.BZ2Decompressor,
}


_CORRUPT: Any = (igzip_lib.IsalError, OSError)


def damaged(path: Path, cause: str) -> AtlasfuseError:
    return AtlasfuseError(f"{path} is truncated or damaged: {cause}. Copy or export it again.")


@dataclass(frozen=True)
class Payload:
    """Where voxels lie: a stream that begins `start` bytes into a file, after `skip` decoded bytes."""

    path: Path
    encoding: str = "raw"  # or gzip, zlib, bzip2, text
    start: int = 0
    skip: int = 0

    @classmethod
    def whole(cls, path: Path, skip: int = 0) -> "Payload":
        """A file that may be gzipped as a whole, whatever its name says."""
        with path.open("rb") as file:
            return cls(path, "gzip" if file.read(3) == b"\x1f\x8b\x08" else "raw", skip=skip)

    def check_room(self, size: int) -> None:
        """Refuse a file that is too short to hold `size` bytes of voxels."""
        stored = self.path.stat().st_size - self.start
        ratio = {"raw": 1, "text": 8, "gzip": MAX_DEFLATE_RATIO, "zlib": MAX_DEFLATE_RATIO}.get(self.encoding)
        if min(self.start, self.skip) < 0 or (ratio and stored * ratio < self.skip + size):
            raise damaged(self.path, f"it is too short for the {size:,} bytes of voxels in its header")


class Stream:
    """Decodes a payload from its start, never further than asked. It holds no file open."""

    def __init__(self, payload: Payload) -> None:
        self.payload = payload
        self.position = 0  # in decoded bytes
        self._offset = payload.start
        self._decoder = None if payload.encoding == "raw" else _DECOMPRESSORS[payload.encoding]()

    def chunks(self, size: int) -> Iterator[bytes]:
        """The next `size` bytes, in pieces."""
        stop = self.position + size
        while self.position < stop:
            wanted = min(CHUNK, stop - self.position)
            chunk = self._stored(wanted) if self._decoder is None else self._decoded(wanted)
            self.position += len(chunk)
            yield chunk

    def read(self, size: int) -> bytes:
        return b"".join(self.chunks(size))

    def advance(self, position: int) -> None:
        if self._decoder is None:
            self._offset, self.position = self.payload.start + position, position
        for _ in self.chunks(position - self.position):
            pass

    def finish(self) -> None:
        """Run on to the checksum at the end of a compressed stream."""
        trailer = 0
        while self._decoder is not None and not self._decoder.eof:
            trailer += len(self._decoded(CHUNK))
            if trailer > MAX_TRAILER:
                raise damaged(self.payload.path, "it holds far more voxels than its header says")

    def _stored(self, size: int) -> bytes:
        with self.payload.path.open("rb", buffering=0) as file:
            file.seek(self._offset)
            data = file.read(size)
        if not data and self._decoder is None:
            raise damaged(self.payload.path, "it ends early")
        self._offset += len(data)
        return data

    def _decoded(self, size: int) -> bytes:
        assert self._decoder is not None
        if self._decoder.eof:  # bgzip and parallel compressors write several streams in a row
            self._offset -= len(self._decoder.unused_data)
            self._decoder = _DECOMPRESSORS[self.payload.encoding]()
        # The decoder works ahead on whatever it is given, and a header needs little.
        hungry = self._decoder.needs_input  # it may still hold decoded bytes
        data = self._stored(min(CHUNK, size + _HEADER_BYTES)) if hungry else b""
        try:
            decoded: bytes = self._decoder.decompress(data, size)
        except _CORRUPT:
            raise damaged(self.payload.path, "its compressed data is corrupt") from None
        if hungry and not (data or decoded or self._decoder.eof):
            raise damaged(self.payload.path, "it ends early")
        return decoded


def compressed(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """A gzip or zlib stream, with no name or time stamp in it."""
    compressor = isal_zlib.compressobj(1, wbits={"gzip": 31, "zlib": 15}[encoding])
    yield from map(compressor.compress, chunks)
    yield compressor.flush()
