"""Many strings in little memory."""

import os
from array import array
from collections.abc import Iterable


class PackedStrings:
    """A list of strings in two arrays. Forked workers would copy a list, since reads change refcounts."""

    def __init__(self, strings: Iterable[str] = ()) -> None:
        self.data, self.ends = bytearray(), array('q', [0])
        for string in strings:
            self.append(string)

    def append(self, string: str) -> None:
        self.data += string.encode('utf-8', 'surrogateescape')
        self.ends.append(len(self.data))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def file_name(self, index: int) -> str:
        """A string as the name of a file, which is saved in UTF-8 whatever the locale."""
        return os.fsdecode(bytes(self.data[self.ends[index] : self.ends[index + 1]]))

    def __getitem__(self, index: int) -> str:
        return self.data[self.ends[index] : self.ends[index + 1]].decode('utf-8', 'surrogateescape')
