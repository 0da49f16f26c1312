"""What an item may be called, and how ``index.txt`` is read."""

import codecs
import os
import re
import unicodedata
from collections.abc import Iterator

INDEX = "index.txt"
SUFFIXES = (".img", ".mask")

# File systems allow 255 bytes, and the suffix needs five.
_LONGEST = 250
# What Python calls white space, then the invisible characters that editors and pasting leave:
# byte-order mark, zero-width space, and the end-of-file mark of Windows' `copy`.
_BLANK = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\ufeff\u200b\x1a"
_NEVER = re.compile(r"[/\\\x00-\x1f\x7f-\x9f\u2028\u2029\ufeff\ud800-\udfff]")
_NOT_ON_WINDOWS = re.compile(r'[<>:"|?*]')
_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[1-9¹²³]) *(\.|$)", re.I)
_MARKS = (  # UTF-32 first: its little-endian mark begins with that of UTF-16.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def fault(name: str, *, windows: bool = os.name == "nt") -> str | None:
    """Why ``name`` is not a plain file name that survives a trip through the index."""
    if name in ("", ".", ".."):
        return "it is empty" if not name else "it stands for a directory"
    if found := _NEVER.search(name):
        return f"it contains {found[0]!r}"
    if name != name.strip(_BLANK):
        return "it begins or ends with a space or an invisible character"
    if len(name.encode()) > _LONGEST:
        return f"it is longer than {_LONGEST} bytes in UTF-8"
    try:
        os.fsencode(name)
    except UnicodeEncodeError as error:
        return f"this Python encodes file names as {error.encoding} (run it with PYTHONUTF8=1)"
    if windows and (found := _NOT_ON_WINDOWS.search(name)):
        return f"it contains {found[0]!r}, which Windows forbids"
    if windows and _DEVICE.match(name):
        return "Windows reserves it for a device"
    return None


def fold(name: str) -> str:
    """The same string for all names that Windows or macOS would take for one file."""
    folded = unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())
    return name if folded == name else folded  # Lets the caller keep one string, not two.


def _encoding(raw: bytes) -> str:
    for marks, encoding in _MARKS:
        if raw.startswith(marks):
            return encoding
    if b"\0" not in raw:
        return "utf-8"
    # UTF-16 without a mark. The zero half of a line break, or else of a letter, gives the order.
    for encoding in ("utf-16-le", "utf-16-be"):
        if "\n" in raw.decode(encoding, "replace"):
            return encoding
    return "utf-16-le" if raw[1::2].count(0) >= raw[::2].count(0) else "utf-16-be"


def _lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(re.split(r"\r\n|[\r\n\x85\u2028\u2029]", text), start=1):
        if name := line.strip(_BLANK):
            yield number, name


def parse_index(raw: bytes, path: str) -> list[str]:
    """The names in an index, in order; a ``ValueError`` names ``path`` and the line at fault."""
    encoding = _encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        number = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{path}, line {number}: this is not {encoding.upper()} text ({error.reason}). "
            "The file is cut short, or is in a legacy encoding: save it as UTF-8."
        ) from None
    lines: dict[str, int] = {}
    for number, name in _lines(text):
        if why := fault(name):
            raise ValueError(
                f"{path}, line {number}: {name[:80]!r} is not a plain file name: {why}. "
                "Each line holds one item's name, with no directory and no suffix."
            )
        if lines.setdefault(name, number) != number:
            raise ValueError(
                f"{path}, line {number}: {name!r} is already on line {lines[name]}. "
                "Remove one of them; to draw an item more often, use a sampler."
            )
    return list(lines)


def salvage_index(raw: bytes) -> set[str]:
    """The usable names in an index that may be damaged."""
    text = raw.decode(_encoding(raw), "replace")
    return {name for _, name in _lines(text) if not fault(name)}
