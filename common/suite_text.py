"""A suite's text as it may be shared: without its secrets, and without its comments, which may hold any."""

import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode

from psgd_bench.common.secrets import Secrets, concealed, entry_key, item_key


@dataclass
class Shareable:
    text: str
    secrets: Secrets
    # By where it starts in the original, each scalar that has a secret, with references.
    scalars: dict[int, str]


def _scalars(node: Node, key: str) -> Iterator[tuple[ScalarNode, str]]:
    """Each with the name that it goes by. One that has aliases comes once for each."""
    if isinstance(node, ScalarNode):
        yield node, key
    elif isinstance(node, MappingNode):
        for name, item in node.value:
            yield name, ""
            yield from _scalars(item, entry_key(key, name.value))
    else:
        for before, item in zip([None, *node.value], node.value):
            yield from _scalars(item, item_key(key, before and before.value))


def _without_comments(gap: str) -> str:
    """`gap` lies between two scalars."""
    return re.sub(r"[ \t]*#.*", "", re.sub(r"(?<=\n)[ \t]*#.*\n", "", gap))


def shareable(text: str, key: str = "") -> Shareable:
    """The text must be a valid suite, or the value of the option `key`."""
    with warnings.catch_warnings(action="ignore"):
        roots = list(YAML(typ="base", pure=True).compose_all(text))
    result, nodes = Shareable("", {}, {}), {}
    for node, name in (each for root in roots for each in _scalars(root, key)):
        if node.value:
            nodes[node.start_mark.index] = node
        if (hidden := concealed(node.value, result.secrets, name)) != node.value:
            result.scalars[node.start_mark.index] = hidden
    pieces, done = [], 0
    for start, node in sorted(nodes.items()):
        written = text[start : node.end_mark.index].rstrip()
        pieces.append(_without_comments(text[done:start] if done else f"\n{text[:start]}"))
        done = start + len(written)
        if start in result.scalars or node.style in ("|", ">"):  # A block's first line may have a comment.
            anchor = f"&{node.anchor} " if node.anchor else ""
            written = anchor + json.dumps(result.scalars.get(start, node.value), ensure_ascii=False)
        pieces.append(written)
    result.text = "".join([*pieces, _without_comments(text[done:])]).lstrip("\n")
    return result
