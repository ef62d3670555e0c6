"""What every command shares: help, the version, and how it fails."""

import errno
import os
import sys
import tomllib
from pathlib import Path

import pytest
from commands import ROOT, run_command
from typer.testing import CliRunner

from nextitem import compiled, simulator
from nextitem.cli import app
from nextitem.errors import UserError


def test_the_version_is_the_projects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(app, ["--version"]).stdout == f"nextitem {version}\n"


def test_help_imports_nothing_heavy():
    result = run_command(sys.executable, "-X", "importtime", "-m", "nextitem", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"duckdb", "fastapi", "numpy", "pydantic", "redis", "rich", "torch"}


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UserError("Add [train]."), 1, "Error: Add [train]."),
        (OSError(errno.ENOSPC, "No space left", "a.csv"), 1, "Error: No space left: a.csv"),
        (MemoryError(), 1, "Error: This machine ran out of memory."),
        (KeyboardInterrupt(), 130, "Interrupted."),
    ],
)
def test_a_failure_that_is_not_a_bug_is_one_sentence(error, status, message, monkeypatch, tmp_path):
    def raise_error(**_):
        raise error

    monkeypatch.setattr(simulator, "simulate_shop", raise_error)
    result = CliRunner().invoke(app, ["simulate", str(tmp_path)])
    assert (result.exit_code, result.stdout, result.stderr) == (status, "", f"{message}\n")


def test_a_bug_shows_its_traceback_without_locals(tmp_path):
    script = tmp_path / "bug.py"
    script.write_text(
        "from nextitem.cli import app, main\n"
        "@app.command()\n"
        "def bug():\n"
        "    key = 'hunter' + '2'\n"
        "    raise RuntimeError(len(key))\n"
        "main()\n"
    )
    stderr = run_command(sys.executable, script, "bug", status=1).stderr
    assert "RuntimeError: 7" in stderr
    assert "hunter2" not in stderr


def test_simulate_overwrites_nothing(tmp_path):
    (tmp_path / "events.csv").write_text("mine")
    result = CliRunner().invoke(app, ["simulate", str(tmp_path)])
    assert result.exit_code == 1
    assert "Name another directory" in result.stderr
    assert (tmp_path / "events.csv").read_text() == "mine"


def test_a_read_only_install_gets_a_private_copy_of_its_compiled_code(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "kernel.nbi").write_text("compiled")
    monkeypatch.setenv(compiled.VARIABLE, str(tmp_path))
    monkeypatch.setattr(os, "access", lambda *_: False)  # as root, every directory can be written
    compiled.ensure_writable_cache()
    copy = Path(os.environ[compiled.VARIABLE])
    assert copy != tmp_path
    assert (copy / "model" / "kernel.nbi").read_text() == "compiled"
    assert copy.stat().st_mode & 0o077 == 0
