"""YAML as a tree of text that remembers its lines.

Scalars stay text until it is known what they are for, so `label: no` and `lr: 1e-3` both mean what they say.
"""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.error import MarkedYAMLError

from psgd_bench.common.names import match, unknown
from psgd_bench.common.suite_text import shareable
from psgd_bench.suites import variables
from psgd_bench.suites.errors import Place, SuiteError

MAX_BYTES = 256 * 1024
MAX_NODES = 50_000  # with aliases expanded
MAX_DEPTH = 20

_INTEGER = re.compile(r"[-+]?[0-9](_?[0-9]){0,30}")
_REAL = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?")
_INFINITE = re.compile(r"[-+]?\.?(inf|infinity|nan)")
_WORDS = {"": None, "~": None, "null": None, "none": None, "true": True, "false": False}


@dataclass
class Node:
    value: "str | list[Node] | dict[str, Node]"
    place: Place
    size: int = 1
    depth: int = 0
    is_quoted: bool = False
    # What was written, where `value` is the reference to a password that looks like a number.
    number: int | float | None = None

    def error(self, cause: str) -> SuiteError:
        return self.place.error(cause)

    def placed(self, place: Place) -> "Node":
        return replace(self, place=place)

    def conceal(self, with_references: str) -> None:
        written, self.value = self.plain(), with_references
        self.number = None if isinstance(written, str) else written

    def plain(self, quotes_count: bool = False) -> Any:
        """The value, with every scalar read as what it looks like; or only those without quotes."""
        if isinstance(self.value, list):
            return [item.plain(quotes_count) for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.plain(quotes_count) for key, item in self.value.items()}
        if quotes_count and (self.is_quoted or self.number is not None):
            return self.value
        if self.number is not None:
            return self.number
        word = self.value.strip().lower().replace("−", "-")
        if _INTEGER.fullmatch(word):
            return int(word)
        if _REAL.fullmatch(word):
            return float(word)
        if _INFINITE.fullmatch(word):
            return float(word.replace(".", ""))
        return _WORDS.get(word, self.value)

    def text(self) -> str:
        if not isinstance(self.value, str) or not self.value.strip():
            raise self.error("expected some text")
        if re.search(r"[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]", self.value.strip()):
            raise self.error("control characters are not allowed here")
        return self.value.strip()

    def items(self) -> "list[Node]":
        """The entries of a list. A lone value is a list of one."""
        if not self.value:
            raise self.error("the list is empty")
        return self.value if isinstance(self.value, list) else [self]

    def mapping(self, valid: Iterable[str] | None = None, kind: str = "key") -> "dict[str, Node]":
        """The entries of a mapping, under the `valid` spellings of their keys."""
        if isinstance(self.value, str) and self.plain() is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.error("expected `key: value` pairs")
        return dict(self.value) if valid is None else respelled(self.value, list(valid), kind)


def respelled(entries: dict[str, Node], valid: list[str], kind: str) -> dict[str, Node]:
    result = {}
    for key, node in entries.items():
        name = match(key, valid)
        if name is None:
            raise node.error(unknown(kind, key, valid))
        if name in result:
            raise node.error(f"{name!r} is given twice")
        result[name] = node
    return result


class _Builder:
    """Builds nodes from the parser's events, so that limits apply before anything is expanded."""

    def __init__(self, text: str, file: str) -> None:
        self._events, self._file = iter(YAML(typ="base", pure=True).parse(text)), file
        self._anchors: dict[str, Node] = {}
        # By where they start in the text.
        self.scalars: dict[int, Node] = {}

    def document(self) -> Node:
        roots = [
            self._node(next(self._events), "", 0)
            for event in self._events
            if isinstance(event, events.DocumentStartEvent)
        ]
        roots = [root for root in roots if root.value != ""]
        if len(roots) > 1:
            raise roots[1].error("a suite file holds one document")
        if not roots:
            raise Place(self._file, 1).error("the file is empty; `psgd-bench init` writes one to start from")
        return roots[0]

    def _until_end(self) -> Iterable[Any]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event

    def _node(self, event: Any, key: str, depth: int, line: int | None = None) -> Node:
        place = Place(self._file, line or event.start_mark.line + 1, key)
        if depth > MAX_DEPTH:
            raise place.error(f"nested deeper than the limit of {MAX_DEPTH}")
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise place.error(unknown("anchor", event.anchor, self._anchors))
            return self._anchors[event.anchor]
        if event.tag and not re.fullmatch(r"!|tag:yaml.org,2002:(str|int|float|bool|null|seq|map)", str(event.tag)):
            raise place.error(f"the tag {event.tag} is not supported")
        if isinstance(event, events.ScalarEvent):
            is_quoted = event.style in ("'", '"') or str(event.tag).endswith(":str")
            node = self.scalars[event.start_mark.index] = Node(event.value, place, is_quoted=is_quoted)
        else:
            if isinstance(event, events.SequenceStartEvent):
                node = Node(children := self._list(key, depth), place)
            else:
                node = Node(entries := self._mapping(depth), place)
                children = list(entries.values())
            node.size += sum(child.size for child in children)
            node.depth = 1 + max((child.depth for child in children), default=0)
            if node.size > MAX_NODES or node.depth > MAX_DEPTH:
                raise place.error(f"past the limit of {MAX_NODES:,} values, {MAX_DEPTH} deep, with aliases expanded")
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _list(self, key: str, depth: int) -> list[Node]:
        items: list[Node] = []
        previous: Any = None
        for event in self._until_end():
            items.append(self._node(event, key, depth + 1))
            if _splits_a_number(previous, event):
                raise items[-1].error(f"{previous.value},{event.value}: write decimals with a point")
            previous = event
        return items

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self._until_end():
            name = self._node(event, "", depth + 1)
            if not isinstance(name.value, str):
                raise name.error("a key must be plain text")
            key, line = name.value.strip(), event.start_mark.line + 1
            node = self._node(next(self._events), key[:100], depth + 1, line)
            if key == "<<":
                for source in node.items():
                    merged = source.mapping() | merged
            elif key in own:
                raise Place(self._file, line, key).error(f"duplicate key; it is also on line {own[key].place.line}")
            elif own and node.value == "" and re.fullmatch(r"[0-9][0-9e-]*", key):
                last = list(own.values())[-1]
                raise last.error(f"{last.value},{key}: write numbers with a decimal point and no commas")
            else:
                own[key] = node
        return merged | own


def _splits_a_number(first: Any, second: Any) -> bool:
    """Whether `[0,01]` was written for 0.01."""
    if not (isinstance(first, events.ScalarEvent) and isinstance(second, events.ScalarEvent)):
        return False
    touching = second.start_mark.index == first.end_mark.index + 1
    return touching and first.value.isdigit() and re.fullmatch(r"0[0-9]+", second.value) is not None


def parse(text: str, file: str, key: str = "") -> tuple[Node, str]:
    """The tree, and the text to store. Neither has a secret. `key` names the option, if the text is one's value."""
    try:
        with warnings.catch_warnings(action="ignore"):
            builder = _Builder(text, file)
            root = builder.document()
        shared = shareable(text, key)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        lines = text.split("\n")
        if line <= len(lines) and re.match(r"[ -]*\t", lines[line - 1]):
            raise Place(file, line).error("a tab in the indentation; YAML needs spaces") from None
        if error.problem_mark and text.startswith("${", error.problem_mark.index - 1):
            raise Place(file, line).error('within {} or [], a variable needs quotes: "${NAME}"') from None
        start = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise Place(file, line).error(f"not valid YAML: {error.problem}{start}") from None
    except SuiteError:
        raise
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise Place(file, line).error(f"not valid YAML: {str(error).splitlines()[0]}") from None
    for index, with_references in shared.scalars.items():
        builder.scalars[index].conceal(with_references)
    variables.remember(shared.secrets, shared.text)
    return root, shared.text
