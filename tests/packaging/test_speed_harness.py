"""The benchmarks need real data and an idle machine, so only their own logic is tested here."""

import runpy
import sys

import pytest
from commands import ROOT, run_command

ResultRow = runpy.run_path(ROOT / "benchmarks/speed/results.py")["ResultRow"]


def test_a_row_shows_a_ratio_where_it_has_a_reference():
    faster = ResultRow("Lists", 2_700, "requests/s", "plain", 600)
    assert faster.format_markdown() == "| Lists | 2,700 requests/s | plain: 600 | 4.50x |"
    assert ResultRow("Ready", 2.5, "s").format_markdown() == "| Ready | 2.5 s |  |  |"


@pytest.mark.skipif(sys.platform != "linux", reason="it pins processes to cores")
def test_every_line_imports_and_missing_data_is_named(tmp_path):
    done = run_command(sys.executable, "-m", "benchmarks.speed", tmp_path, cwd=ROOT, status=2)
    assert "has no ml-1m/ml-1m.txt" in done.stderr
