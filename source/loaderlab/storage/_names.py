"""What an item and its fields may be called, and the names of their files."""

import os
import re
import unicodedata

Fields = tuple[str, ...]
# The fields of every item in format version 1.
IMAGE_AND_MASK: Fields = ("img", "mask")

LONGEST_FILE_NAME = 255  # In bytes, on the usual file systems.
_LONGEST = LONGEST_FILE_NAME - len(".mask")
# What Python calls white space, then the invisible characters that editors and pasting leave:
# byte-order mark, zero-width space, and the end-of-file mark of Windows' `copy`.
BLANK = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\ufeff\u200b\x1a"
_NEVER = re.compile(r"[/\\\x00-\x1f\x7f-\x9f\u2028\u2029\ufeff\ud800-\udfff]")
_NOT_ON_WINDOWS = re.compile(r'[<>:"|?*]')
_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[1-9¹²³]) *(\.|$)", re.I)


def file_name(name: str, field: str) -> str:
    """The file that holds one field of an item."""
    # With ".npy" last, no choice of names gives "index.txt" or a program such as "run.bat".
    return f"{name}.{field}" if field in IMAGE_AND_MASK else f"{name}.{field}.npy"


def _encoding_fault(text: str) -> str | None:
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        return f"this Python encodes file names as {error.encoding} (run it with PYTHONUTF8=1)"
    return None


def fault(name: str, *, windows: bool = os.name == "nt") -> str | None:
    """Why ``name`` is not a plain file name that survives a trip through the index."""
    if name in ("", ".", ".."):
        return "it is empty" if not name else "it stands for a directory"
    if found := _NEVER.search(name):
        return f"it contains {found[0]!r}"
    if name != name.strip(BLANK):
        return "it begins or ends with a space or an invisible character"
    if len(name.encode()) > _LONGEST:
        return f"it is longer than {_LONGEST} bytes in UTF-8"
    if windows and (found := _NOT_ON_WINDOWS.search(name)):
        return f"it contains {found[0]!r}, which Windows forbids"
    if windows and _DEVICE.match(name):
        return "Windows reserves it for a device"
    return _encoding_fault(name)


def fields_fault(name: str, fields: Fields) -> str | None:
    """Why the item ``name`` cannot have these fields."""
    if fields == IMAGE_AND_MASK:
        return None
    if "img" not in fields:
        return "every item needs the field 'img'"
    seen: dict[str, str] = {}
    for field in fields:
        if field == "name":
            return "'name' is the item's name, and cannot be a field"
        # No dot, or the field "b.c" of the item "a" and the field "c" of "a.b" would share a file.
        if not field or not ("_" + field.replace("-", "_")).isidentifier():
            return f"the field name {field!r} must consist of letters, digits, '_' and '-'"
        if fold(field) in seen:
            return f"{seen[fold(field)]!r} and {field!r} count as the same field name"
        seen[fold(field)] = field
        if len(file_name(name, field).encode()) > LONGEST_FILE_NAME:
            return f"the file name for {field!r} is longer than {LONGEST_FILE_NAME} bytes in UTF-8"
        if why := _encoding_fault(field):
            return why
    return None


def fold(name: str) -> str:
    """The same string for all names that Windows or macOS would take for one file."""
    folded = unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())
    return name if folded == name else folded  # Lets the caller keep one string, not two.
