"""Files of tokens: with the header of llm.c and modded-nanogpt, or bare as nanoGPT's are."""

import hashlib
import mmap
import os
import re
from collections.abc import Sequence

import numpy as np

from psgd_bench.suites.data.tokens import Source

ENDING = ".bin"
# A header is 256 int32: these two, the number of tokens, and zeros.
MAGIC, VERSION = 20240520, 1
HEADER_BYTES = 1024
# Past this for all shards together, sizes, times of change and samples stand for their content.
MAX_HASHED_BYTES = 2**28
_TOKEN = np.dtype("<u2")
_SAMPLES, _SAMPLE_TOKENS = 16, 1024
# A map keeps every page that was touched, and the system's read-ahead too, so each serves only a few windows.
_WINDOWS_OF_A_MAP = 16
_NOT_IN_TEXT = re.compile(rb"[\x00-\x08\x0e-\x19]")


def has_header(head: bytes) -> bool:
    return head.startswith(MAGIC.to_bytes(4, "little"))


def _check_header(path: str, head: bytes, size: int) -> None:
    if size < HEADER_BYTES:
        raise ValueError(f"{path} is cut short, within its header")
    _, version, count = np.frombuffer(head, "<u4", 3).tolist()
    if version != VERSION:
        raise ValueError(f"{path} has a wrong header: its version is {version}, and only {VERSION} is known")
    if size != (expected := HEADER_BYTES + count * _TOKEN.itemsize):
        fault = "is cut short" if size < expected else "has a wrong header"
        raise ValueError(f"{path} {fault}: the header's {count:,} tokens make {expected:,} bytes, and it has {size:,}")


def _check_bare(path: str, head: bytes, size: int) -> None:
    """Any bytes pass for tokens, so this looks for the marks of other files. A cut between two tokens can't be seen."""
    if not _NOT_IN_TEXT.search(head):
        raise ValueError(f"{path} holds text, and only a shard of tokens may end in {ENDING}. Rename it to .txt")
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        raise ValueError(f"{path} was written by `np.save`. Save the tokens as uint16 with `tofile`")
    if size > HEADER_BYTES and any(head[:12]) and not any(head[12:HEADER_BYTES]):
        magic = int.from_bytes(head[:4], "little")
        raise ValueError(f"{path} has a wrong header: it starts with {magic}, and one of uint16 tokens with {MAGIC}")
    if size % _TOKEN.itemsize:
        raise ValueError(f"{path} is cut short, or isn't in uint16: it has an odd number of bytes")
    halves = np.frombuffer(head, _TOKEN)
    if halves[1::2].max(initial=0) < 4 <= halves[::2].max():  # The upper halves of tokens below 2¹⁸.
        raise ValueError(f"{path} seems to hold tokens of 32 or 64 bits. Save them as uint16")


def _version_of(found: os.stat_result) -> tuple[int, int]:
    return found.st_size, found.st_mtime_ns


class Shard(Source):
    """Making one checks its layout and a sample of its tokens. It holds no open file and no memory."""

    def __init__(self, path: str, vocabulary: int) -> None:
        try:
            with open(path, "rb") as file:
                head, self.version = file.read(2**14), _version_of(os.fstat(file.fileno()))
        except OSError as error:
            raise ValueError(f"can't read {path} ({error.strerror})") from None
        size, self.offset = self.version[0], HEADER_BYTES if has_header(head) else 0
        if size:
            (_check_header if self.offset else _check_bare)(path, head, size)
        if size == self.offset:
            raise ValueError(f"{path} has no tokens")
        super().__init__(path, (size - self.offset) // _TOKEN.itemsize, vocabulary)
        length = min(_SAMPLE_TOKENS, self.size)
        sample = self.read(np.arange(_SAMPLES) * (self.size - length) // (_SAMPLES - 1), length)
        self.digest = hashlib.sha256(sample.data).hexdigest()

    def _gather(self, positions: np.ndarray) -> np.ndarray:
        tokens = np.empty(positions.shape, _TOKEN)
        with open(self.name, "rb") as file:
            if _version_of(os.fstat(file.fileno())) != self.version:
                raise ValueError(f"{self.name} changed while it was in use")
            for start in range(0, len(positions), _WINDOWS_OF_A_MAP):
                rows = slice(start, start + _WINDOWS_OF_A_MAP)
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                    if hasattr(mmap, "MADV_RANDOM"):
                        mapped.madvise(mmap.MADV_RANDOM)
                    tokens[rows] = np.frombuffer(mapped, _TOKEN, offset=self.offset)[positions[rows]]
        return tokens


def open_shards(paths: Sequence[str], vocabulary: int) -> list[Shard]:
    shards = [Shard(path, vocabulary) for path in paths]
    bare = [shard.name for shard in shards if not shard.offset]
    if 0 < len(bare) < len(shards):
        raise ValueError(f"{bare[0]} has a wrong header or none, and other shards beside it have one")
    return shards


def fingerprint_of(*groups: Sequence[Shard]) -> str:
    """It leaves out their paths, so that a project can move."""

    def content(shard: Shard) -> str:
        with open(shard.name, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    is_large = sum(shard.version[0] for shards in groups for shard in shards) > MAX_HASHED_BYTES
    stamps = [[(shard.version, shard.digest) if is_large else content(shard) for shard in shards] for shards in groups]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()
