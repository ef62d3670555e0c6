"""Runs a function in a subprocess, whose exit frees all the memory that it allocated."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from nextitem.errors import UserError


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """`function`, `arguments` and the result are pickled. Any failure raises `UserError`."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return function(*arguments)  # torchrun's process group belongs to this process
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run_child, args=(sender, function, *arguments))
    child.start()
    sender.close()
    try:
        result: Result | UserError = receiver.recv()
    except EOFError:
        child.join()
        cause = (
            "it was killed, usually for lack of memory"
            if child.exitcode == -signal.SIGKILL
            else "see above"
        )
        raise UserError(f"Training ended with status {child.exitcode}: {cause}.") from None
    except KeyboardInterrupt:
        child.terminate()
        raise
    finally:
        receiver.close()
        child.join()
    if isinstance(result, UserError):
        raise result
    return result


def _run_child(sender: Connection, function: Callable[..., object], *arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent forwards Ctrl-C as SIGTERM
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # The parent has already logged these warnings.
    logging.getLogger("nextitem.service.storage.redis.connection_pool").disabled = True
    with suppress(KeyboardInterrupt):
        try:
            sender.send(function(*arguments))
        except (UserError, OSError) as error:
            sender.send(UserError(str(error)))
        except MemoryError:
            sender.send(UserError("This machine ran out of memory."))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
