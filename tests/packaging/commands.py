"""Runs nextitem's commands the way a user's shell would."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from harness import wait_until

ROOT = Path(__file__).parents[2]
ENV = {k: v for k, v in os.environ.items() if not k.startswith("NEXTITEM_")}


def run_command(*command, cwd=None, env=ENV, status=0):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, text=True, capture_output=True, timeout=600
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


@contextmanager
def start_process(*command, cwd=None, env=ENV, **options):
    with subprocess.Popen(
        list(map(str, command)), cwd=cwd, env=env, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def wait_while_running(check, *processes):
    """The first true result, which must come while the processes live."""

    def try_check():
        assert [process.args for process in processes if process.poll() is not None] == []
        with suppress(httpx.ConnectError):
            return check()

    return wait_until(try_check, 300)


def create_client(port):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
