"""The simulated shop's files, and the steps that load them and train."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from nextitem.errors import UserError
from nextitem.times import SECOND

FILES = EVENTS, ITEMS, SHELVES = "events.csv", "items.csv", "shelves.json"

_EVENTS_PER_USER = 30
_COMMON_OPTIONS = {"distinct": "family", "fields": ["price", "image"]}
_FOR_YOU_OPTIONS = {"k": 8, "seen": "exclude", "explore": 0.125, **_COMMON_OPTIONS}
DEMO_SHELVES = [
    {"name": "for-you", **_FOR_YOU_OPTIONS},
    {"name": "for-you-by-margin", **_FOR_YOU_OPTIONS, "weight_by": "margin"},
    {"name": "buy-again", "k": 4, "seen": "purchased", **_COMMON_OPTIONS},
    {"name": "new-in", "k": 8, "filter": ["age_days<14"], **_COMMON_OPTIONS},
    {
        "name": "gifts-under-30",
        "k": 8,
        "filter": ["price<30"],
        "pins": [{"item_id": "sim-123", "position": 1}],
        "boosts": [{"filter": ["brand=Reed"], "factor": 2}],
        **_COMMON_OPTIONS,
    },
]


class StepFailedError(Exception):
    """A step failed and printed its own error. The argument is its exit status."""


def write_shop(output_directory: Path, *, users: int, items: int, events: int, seed: int) -> None:
    """Write the files of a shop whose 90 days of events end now."""
    from nextitem import simulator  # keeps DuckDB out of the demo's serving process

    if existing := [name for name in FILES if (output_directory / name).exists()]:
        raise UserError(
            f"{output_directory} already contains {existing[0]}. Name another directory."
        )
    now = int(time.time()) * SECOND
    shop = simulator.simulate_shop(users=users, items=items, events=events, end=now, seed=seed)
    shop = shop.add_orders(seed)
    output_directory.mkdir(parents=True, exist_ok=True)
    shop.write_events(output_directory / EVENTS, event_ids=True)  # a repeated import stores nothing
    shop.write_items(output_directory / ITEMS)
    (output_directory / SHELVES).write_text(json.dumps({"shelves": DEMO_SHELVES}, indent=2) + "\n")


def prepare_demo(
    data_directory: Path, events: int, steps: int, print_command: Callable[[str], None]
) -> None:
    """Run each step as a subprocess, which keeps PyTorch out of the serving process."""
    shop = data_directory / "shop"
    shutil.rmtree(shop, ignore_errors=True)  # left by a demo that was interrupted
    for arguments in (
        ["simulate", shop, "--users", events // _EVENTS_PER_USER, "--events", events],
        ["import", shop / EVENTS, "--items", shop / ITEMS, "--shelves", shop / SHELVES],
        ["train", "--steps", steps],
    ):
        print_command(shlex.join(["nextitem", *map(str, arguments)]))
        _run_step(*map(str, arguments))


def _run_step(*arguments: str) -> None:
    # In its own process group, so that a terminal's Ctrl-C does not signal it a second time.
    with subprocess.Popen([sys.executable, "-m", "nextitem", *arguments], process_group=0) as step:
        try:
            if step.wait():
                raise StepFailedError(step.returncode)
        except KeyboardInterrupt:
            step.terminate()
            step.wait()
            raise StepFailedError(130) from None
