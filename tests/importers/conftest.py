import json
from itertools import chain
from pathlib import Path

import pytest

from nextitem.importers import FileOptions, read_inputs
from nextitem.model.data.roles import EventTypeMapping


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="file.csv"):
        """A list of objects is written as JSON Lines. A path is returned as it is."""
        if isinstance(content, Path):
            return content
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True, parents=True)
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def open_inputs(write_file):
    def open_inputs(*contents, items=None, mapping=None, **options):
        names = ["file.csv", *(f"file-{index}.csv" for index in range(1, len(contents)))]
        paths = list(map(write_file, contents, names, strict=False))
        item_path = None if items is None else write_file(items, "items.csv")
        return read_inputs(paths, item_path, FileOptions(**options), mapping or EventTypeMapping())

    return open_inputs


@pytest.fixture
def read_events(open_inputs):
    def read_events(*contents, **options):
        with open_inputs(*contents, **options) as inputs:
            return list(chain.from_iterable(inputs.events.iterate_chunks(100)))

    return read_events


@pytest.fixture
def read_times(read_events):
    """Returns (user, item, time) for each event."""
    return lambda *contents, **options: [event[:3] for event in read_events(*contents, **options)]


@pytest.fixture
def read_types(read_events):
    """Returns (user, item, type, value) for each event."""
    return lambda *contents, **options: [
        (*event[:2], event.type, event.value) for event in read_events(*contents, **options)
    ]


@pytest.fixture
def read_summary(open_inputs):
    def read_summary(*contents, **options):
        with open_inputs(*contents, **options) as inputs:
            return inputs.summary

    return read_summary


@pytest.fixture
def read_items(open_inputs):
    def read_items(content, events=(), **options):
        with open_inputs(*events, items=content, **options) as inputs:
            return list(inputs.items.iterate_updates())

    return read_items
