"""The folder in which a writer keeps its unfinished work.

Whatever a writer does to the dataset's directory is a rename out of or into its workspace. So
each step is atomic, and a writer whose workspace a newer one has taken away can do no harm.
"""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress

from loaderlab.storage._files import read_file
from loaderlab.storage._names import INDEX, SUFFIXES, salvage_index

_FOLDER = re.compile(r"unfinished-[0-9a-f]{16}")
# The names whose files this writer may have put into the directory, and the index it removed.
# A later writer deletes these files, and no others.
JOURNAL = "names.txt"
OLD_INDEX = "old-index.txt"


def _new_path(directory: str) -> str:
    return os.path.join(directory, f"unfinished-{os.urandom(8).hex()}")


def read_names(path: str, *, whole_lines: bool = False) -> set[str]:
    """The usable names in a list that may be missing or damaged."""
    try:
        raw = read_file(path).tobytes()
    except (FileNotFoundError, ValueError):
        return set()
    return salvage_index(raw[: raw.rfind(b"\n") + 1] if whole_lines else raw)


class Workspace:
    """A folder named ``unfinished-...`` inside the dataset's directory."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.directory = os.path.dirname(path)
        self._journal_size = 0

    @classmethod
    def create(cls, directory: str) -> "Workspace":
        workspace = cls(_new_path(directory))
        os.mkdir(workspace.path)
        return workspace

    @classmethod
    def find(cls, directory: str) -> list["Workspace"]:
        with os.scandir(directory) as entries:
            return [
                cls(entry.path)
                for entry in entries
                if _FOLDER.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False)
            ]

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def claims(self) -> set[str]:
        """The items that this workspace's writer was adding or removing."""
        added = read_names(self.file(JOURNAL), whole_lines=True)
        return added | read_names(self.file(OLD_INDEX))

    def claim(self, name: str) -> None:
        """Note ``name``, before any of its files enters the directory."""
        line = name.encode() + b"\n"
        with open(self.file(JOURNAL), "ab") as journal:
            if journal.tell() != self._journal_size:  # A full disk cut the last line short.
                journal.truncate(self._journal_size)
            journal.write(line)
        self._journal_size += len(line)

    def publish(self, file: str) -> None:
        os.replace(self.file(file), os.path.join(self.directory, file))

    def retire_index(self) -> None:
        """From here until the next index is published, the directory does not open."""
        with suppress(FileNotFoundError):
            os.replace(os.path.join(self.directory, INDEX), self.file(OLD_INDEX))

    def delete(self, files: Iterable[str]) -> None:
        """Remove files from the directory; of a link, the link and not its target."""
        for file in files:
            path = os.path.join(self.directory, file)
            if os.path.islink(path) or os.path.isfile(path):
                os.replace(path, self.file("deleted"))
                os.unlink(self.file("deleted"))

    def delete_items(self, names: Iterable[str]) -> None:
        self.delete(name + suffix for name in names for suffix in SUFFIXES)

    def seize(self) -> None:
        """Rename the folder, so that its writer, if it still runs, fails at its next step."""
        path = _new_path(self.directory)
        with suppress(FileNotFoundError):
            os.rename(self.path, path)
        self.path = path

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
