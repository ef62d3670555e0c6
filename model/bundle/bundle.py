"""A bundle is an immutable directory with all that serving needs. It contains no pickles."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from nextitem.errors import UserError
from nextitem.model.bundle.manifest import BUNDLE_FORMAT, Manifest

MANIFEST_FILE = "manifest.json"
_DATA_SUFFIXES = (".json", ".npy", ".npz", ".onnx", ".index")  # such files must have checksums


class CorruptBundleError(UserError):
    @classmethod
    def for_file(cls, path: Path) -> CorruptBundleError:
        return cls(
            f"Model {path.parent.name} is damaged ({path.name} is missing or changed): "
            "activate another version, or train again."
        )


@dataclass(frozen=True)
class Bundle:
    """A bundle directory and its manifest. `ModelArtifacts.load` reads the other files."""

    directory: Path
    manifest: Manifest

    @property
    def version(self) -> str:
        return self.manifest.version

    @classmethod
    def open(cls, directory: Path) -> Bundle:
        """Verify every checksum.

        Raises:
            UserError: A file is missing, changed or unlisted, or the format is too new.
        """
        manifest = read_manifest(directory)
        for name, expected in manifest.checksums.items():
            path = directory / name
            if path.name != name or not path.is_file() or compute_checksum(path) != expected:
                raise CorruptBundleError.for_file(path)
        listed_names = {MANIFEST_FILE, *manifest.checksums}
        for path in directory.glob("*"):
            if path.suffix in _DATA_SUFFIXES and path.name not in listed_names:
                raise CorruptBundleError.for_file(path)
        return cls(directory, manifest)


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(directory: Path) -> Manifest:
    try:
        fields = json.loads((directory / MANIFEST_FILE).read_bytes())
        if fields["format"] > BUNDLE_FORMAT:
            raise UserError(
                f"Model {directory.name} has format {fields['format']}, and this nextitem reads "
                f"formats up to {BUNDLE_FORMAT}: upgrade nextitem."
            )
        return Manifest.model_validate(fields)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CorruptBundleError.for_file(directory / MANIFEST_FILE) from error


def write_manifest(directory: Path, manifest: Manifest) -> Manifest:
    """Write `manifest` with a checksum of every other file in `directory`, and return it."""
    paths = sorted(path for path in directory.iterdir() if path.name != MANIFEST_FILE)
    checksums = {path.name: compute_checksum(path) for path in paths}
    manifest = manifest.model_copy(update={"checksums": checksums})
    (directory / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1))
    return manifest
