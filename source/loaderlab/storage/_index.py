"""The text of a list of items: ``index.txt`` in both versions, and Waldo's ``image_ids.txt``."""

import functools
import math
import re
from collections.abc import Iterator, Mapping

import charset_normalizer

from loaderlab.storage._names import BLANK, IMAGE_AND_MASK, Fields, fault, fields_fault, file_name

INDEX = "index.txt"

# No name contains a slash. So a reader of version 1 refuses the mark and every line with fields,
# and cannot take such an item for one that has only an image and a mask.
_MARK = "loaderlab/format 2"
_ANY_MARK = re.compile(r"loaderlab/format \d+")
_SEPARATOR = re.compile(r"\s/\s")

_MARKED = ["utf_16", "utf_32"]  # The library tries these only after a byte-order mark.
# Allowed only for a file with a zero byte, which no name in UTF-8 has. Otherwise the library takes
# some short lists in UTF-8, or in a legacy encoding, for these.
_UNMARKED = ["utf_16_le", "utf_16_be"]


def format_line(name: str, fields: Fields, *, with_fields: bool) -> bytes:
    """An item's line: with its fields as in version 2, or without them as in version 1."""
    return f"{name} / {' '.join(fields)}\n".encode() if with_fields else f"{name}\n".encode()


def format_index(items: Mapping[str, Fields]) -> Iterator[bytes]:
    """The lines of ``index.txt``, in the lowest version that can hold the items."""
    version2 = any(fields != IMAGE_AND_MASK for fields in items.values())
    if version2:
        yield f"{_MARK}\n".encode()
    for name, fields in items.items():
        yield format_line(name, fields, with_fields=version2)


def _decode(raw: bytes) -> str | None:
    allowed = [*_MARKED, *(_UNMARKED if b"\0" in raw else ["utf_8"])]
    # No threshold, because a list of names need not look like text in any language.
    match = charset_normalizer.from_bytes(raw, threshold=math.inf, cp_isolation=allowed).best()
    return None if match is None else str(match)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(re.split(r"\r\n|[\r\n\x85\u2028\u2029]", text), start=1):
        if line := line.strip(BLANK):
            yield number, line


@functools.lru_cache(maxsize=256)  # Most items then share one tuple.
def _fields(text: str) -> Fields:
    return tuple(text.split())


def _split(line: str) -> tuple[str, Fields | None]:
    name, *rest = _SEPARATOR.split(line, maxsplit=1)
    return name.strip(BLANK), _fields(rest[0]) if rest else None


def _text(raw: bytes, path: str) -> str:
    text = _decode(raw)
    if text is None or "\0" in text:
        readable = re.split("[\0\ufffd]", text or raw.decode("utf-8", "replace"), maxsplit=1)[0]
        number = readable.count("\n") + 1
        raise ValueError(
            f"{path}, line {number}: this is not UTF-8 text, and not UTF-16 or UTF-32. The file "
            "is damaged, or has another encoding: save it as UTF-8."
        )
    return text


def parse_index(raw: bytes, path: str, *, fields: Fields | None = None) -> dict[str, Fields]:
    """The items of a list, in order; a ``ValueError`` names ``path`` and the line at fault.

    With ``fields``, the list holds only names, and every item has those fields.
    """
    text = _text(raw, path)
    # The mark may be on any line, so that a list can be sorted, shuffled or joined with another.
    marks = {line for _, line in _lines(text) if _ANY_MARK.fullmatch(line)}
    if unknown := marks - {_MARK}:
        raise ValueError(
            f"{path} has the mark {min(unknown)!r}, and this release reads only the formats 1 "
            "and 2. Install a newer loaderlab."
        )
    if not marks:
        fields = fields or IMAGE_AND_MASK

    items: dict[str, Fields] = {}
    for number, line in _lines(text):
        if line in marks:
            continue
        name, own = (line, fields) if fields else _split(line)
        if why := _line_fault(name, own, listed=not fields):
            raise ValueError(f"{path}, line {number}: {why}")
        if name in items:
            first = next(n for n, other in _lines(text) if _split(other)[0] == name)
            raise ValueError(
                f"{path}, line {number}: {name!r} is already on line {first}. "
                "Remove one of them; to draw an item more often, use a sampler."
            )
        items[name] = own or ()
    return items


def _line_fault(name: str, fields: Fields | None, *, listed: bool) -> str | None:
    example = "In format 2, a line looks like 'page0 / img mask object_class'."
    if fields is None:
        return f"{name[:80]!r} has no list of fields. {example}"
    if why := fault(name):
        advice = "Each line holds one item's name, with no directory and no suffix."
        if _SEPARATOR.search(name):
            advice = f"If the lines list fields, put the line {_MARK!r} before them."
        return f"{name[:80]!r} is not a plain file name: {why}. {example if listed else advice}"
    if listed and (why := fields_fault(name, fields)):
        return f"{why}. {example}"
    return None


def salvage_files(raw: bytes) -> set[str]:
    """The files of the usable lines in a list that may be damaged."""
    files: set[str] = set()
    for _, line in _lines(_decode(raw) or raw.decode("utf-8", "replace")):
        name, fields = _split(line)
        fields = fields or IMAGE_AND_MASK
        if not fault(name) and not fields_fault(name, fields):
            files.update(file_name(name, field) for field in fields)
    return files
