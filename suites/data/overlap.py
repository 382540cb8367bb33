"""Whether files that are given for validation repeat those for training."""

from collections.abc import Iterator, Sequence

import numpy as np

from psgd_bench.suites.data.tokens import Source

# Each end of a validation file gives this many passages, of this many tokens. Chance or boilerplate explains one.
_PASSAGES, _PASSAGE_TOKENS = 8, 256
_END_TOKENS = 2**14
# Training data is searched whole up to this size, and otherwise at both ends of each file.
MAX_SEARCHED_TOKENS = 2**24
_BLOCK_TOKENS = 2**19


def _block(source: Source, start: int, length: int) -> bytes:
    return source.read(np.array([start]), min(length, source.size - start)).astype("<u4").tobytes()


def _ends(source: Source) -> list[bytes]:
    return [_block(source, start, _END_TOKENS) for start in sorted({0, max(0, source.size - _END_TOKENS)})]


def _passages(end: bytes) -> list[bytes]:
    """Without those that recur within it, as padding and periodic tokens do."""
    tokens = np.frombuffer(end, "<u4")
    starts = np.linspace(0, max(0, len(tokens) - _PASSAGE_TOKENS), _PASSAGES, dtype=int)
    passages = [tokens[start : start + _PASSAGE_TOKENS].tobytes() for start in starts]
    return [passage for passage in passages if end.find(passage) == end.rfind(passage)]


def _searched(source: Source, is_whole: bool) -> Iterator[bytes]:
    if is_whole:
        yield from (_block(source, at, _BLOCK_TOKENS + _PASSAGE_TOKENS) for at in range(0, source.size, _BLOCK_TOKENS))
    else:
        yield from _ends(source)


def check_apart(train: Sequence[Source], validation: Sequence[Source]) -> None:
    """Refuses the same file, a copy, and a file whose start or end is mostly found in the training data.

    It doesn't find single documents that stand in both, nor a part from the middle of large training data.
    """
    advice = "Validation needs tokens that are never trained on"
    trained = {(source.size, source.digest): source.name for source in train}
    for source in validation:
        if twin := trained.get((source.size, source.digest)):
            fault = "is in both `dataset` and `validation`" if twin == source.name else f"is a copy of {twin}"
            raise ValueError(f"{source.name} {fault}. {advice}")
    ends = [(source.name, _passages(end)) for source in validation for end in _ends(source)]
    is_whole = sum(source.size for source in train) <= MAX_SEARCHED_TOKENS
    wanted = {passage for _, passages in ends for passage in passages}
    for source in train:
        found = {passage for block in _searched(source, is_whole) for passage in wanted if passage in block}
        for name, passages in ends:
            if 2 * sum(passage in found for passage in passages) > _PASSAGES:
                raise ValueError(f"{name} overlaps {source.name}. {advice}")
