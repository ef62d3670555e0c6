"""Scratch directories for copies of users' files. The next command removes a killed one's.

A directory is locked while it is in use. The kernel drops the lock however its process ends.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCKED_SUFFIX = ".files"  # a directory gets this suffix only once it is locked


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    remove_abandoned_directories()
    directory = Path(tempfile.mkdtemp(prefix="nextitem-"))
    try:
        with _lock_directory(directory):
            directory = directory.rename(f"{directory}{_LOCKED_SUFFIX}")
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_abandoned_directories() -> None:
    with suppress(OSError):  # a read-only system may have no temporary directory
        for directory in Path(tempfile.gettempdir()).glob(f"nextitem-*{_LOCKED_SUFFIX}"):
            with suppress(OSError), _lock_directory(directory):  # unless it is in use
                shutil.rmtree(directory)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
