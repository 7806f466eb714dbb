"""The keys as one task sees them, and the paths that they name."""

import os
import posixpath
import re
from typing import Any, NoReturn

from imoe.compat.table import Keys


class Scope:
    """The top level of a file, or with ``prefix`` an entry of ``TASKS``, which inherits from it."""

    def __init__(self, keys: Keys, prefix: str = '') -> None:
        self.keys = keys
        self.prefix = prefix
        self.assume, self.warn, self.differ = keys.assume, keys.warn, keys.differ

    def __getitem__(self, name: str) -> Any:
        key = self.key(name)
        value = self.keys[key]
        if key != name:
            self.keys.explain_unread(name, f'{key} takes its place')
        return value

    def __contains__(self, name: str) -> bool:
        """Whether the file gives it."""
        return self.key(name) in self.keys

    def given_or(self, name: str, usable: Any) -> Any:
        """The file's value, or else ``usable``. It is for a key whose default is of no use here."""
        value = self[name]
        if name in self or value == usable:
            return value
        self.assume(f"{name} is not set, and is taken to be {usable!r}, not the original's {value!r}.")
        return usable

    def key(self, name: str) -> str:
        """Where the value comes from. One that is given nowhere is the task's."""
        own = f'{self.prefix}{name}'
        return name if own not in self.keys and name in self.keys else own

    def refuse(self, name: str, because: str) -> NoReturn:
        self.keys.refuse(self.key(name), because)

    def locate(self, path: str) -> str:
        """``path`` under ``DATA_PATH``, where the original puts it there. A URL loses its Ceph cluster."""
        if cluster := re.match(r'([\w-]+):(s3://.*)', path):
            self.assume(f"The Ceph cluster {cluster[1]} is the S3 endpoint of fsspec's settings.")
            return cluster[2]
        if '://' in path or path.startswith(('/', '.', 'work_dirs', 'cluster')):
            return path
        return posixpath.join(os.environ.get('DATA_PATH', ''), path)
