import os

import pytest

from nextitem.resources import count_usable_cores, get_memory_limit_bytes


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_a_containers_quota_limits_the_cores(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert count_usable_cores(tmp_path) == cores


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_reduces_the_memory(name, tmp_path):
    machine_bytes = get_memory_limit_bytes(tmp_path)
    (tmp_path / "memory").mkdir()
    for text, expected in [("max", machine_bytes), (str(2**62), machine_bytes), ("4096", 4096)]:
        (tmp_path / name).write_text(f"{text}\n")
        assert get_memory_limit_bytes(tmp_path) == expected
