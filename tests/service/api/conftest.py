"""Third-party SDKs and client generators, installed from `tests/clients` on first use."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

CLIENTS_DIRECTORY = Path(__file__).parents[2] / "clients"


def install_packages(command, manifest_name, directory_name):
    """Run `command`, unless the directory was installed from the manifest as it is now."""
    manifest, directory = CLIENTS_DIRECTORY / manifest_name, CLIENTS_DIRECTORY / directory_name
    installed_manifest = directory / "installed-manifest"
    with FileLock(CLIENTS_DIRECTORY / "install.lock"):
        if (
            not installed_manifest.exists()
            or installed_manifest.read_text() != manifest.read_text()
        ):
            shutil.rmtree(directory, ignore_errors=True)
            subprocess.run(command, cwd=CLIENTS_DIRECTORY, check=True, timeout=300)
            shutil.copy(manifest, installed_manifest)
    return directory


@pytest.fixture(scope="session")
def node_modules():
    command = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
    return install_packages(command, "package-lock.json", "node_modules")


@pytest.fixture(scope="session")
def python_generator():
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    command += ["--no-compile", "--target", "python_packages", "-r", "requirements.txt"]
    return install_packages(command, "requirements.txt", "python_packages")
