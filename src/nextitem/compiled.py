"""The directory in which Numba caches compiled kernels."""

import atexit
import os
from contextlib import ExitStack, suppress
from pathlib import Path

VARIABLE = "NUMBA_CACHE_DIR"


def ensure_writable_cache() -> None:
    """Numba fails without a writable directory, and ignores a read-only cache.

    So a read-only install gets a temporary directory, with a copy of any cache that it includes.
    """
    configured_directory = os.environ.get(VARIABLE)
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    default_directories = [Path(__file__).parent, user_cache]
    directories = [Path(configured_directory)] if configured_directory else default_directories
    if any(map(_is_writable, directories)):
        return

    import shutil

    from nextitem.scratch import create_scratch_directory

    exit_stack = ExitStack()
    atexit.register(exit_stack.close)
    cache_directory = exit_stack.enter_context(create_scratch_directory())
    os.environ[VARIABLE] = str(cache_directory)
    for source_path in Path(configured_directory).glob("*/*") if configured_directory else ():
        target_path = cache_directory / source_path.parent.name / source_path.name
        target_path.parent.mkdir(exist_ok=True)
        shutil.copyfile(source_path, target_path)


def _is_writable(directory: Path) -> bool:
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return os.access(directory, os.W_OK)
