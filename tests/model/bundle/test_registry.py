import json
import shutil

import pytest

from nextitem.errors import UserError
from nextitem.model.bundle.activations import MAX_RETAINED_VERSIONS
from nextitem.model.bundle.bundle import MANIFEST_FILE, CorruptBundleError
from nextitem.model.bundle.registry import LocalRegistry, ModelNotFoundError, find_bundle_directory


@pytest.fixture(scope="module")
def trained_models(make_model, tmp_path_factory):
    home, sequences = tmp_path_factory.mktemp("home"), [list("abcdef")] * 10
    count = MAX_RETAINED_VERSIONS + 3
    return home, [make_model(home, sequences, steps=1).version for _ in range(count)]


@pytest.fixture
def registry(trained_models, tmp_path):
    return LocalRegistry(shutil.copytree(trained_models[0], tmp_path / "home"))


def test_add_deletes_old_bundles(trained_models, registry):
    expected = trained_models[1][::-1][: MAX_RETAINED_VERSIONS + 1]
    assert [manifest.version for manifest in registry.list_manifests()] == expected


@pytest.mark.parametrize("name", ["model.onnx", "embeddings.npy", MANIFEST_FILE, "scorers.json"])
def test_open_rejects_a_file_that_changed_since_the_last_open(registry, name):
    bundle = registry.open(registry.get_current_version())
    path = bundle.directory / name
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(CorruptBundleError, match=f"damaged .{name}"):
        registry.open(bundle.version)


def test_open_rejects_a_newer_format(registry):
    version = registry.get_current_version()
    (registry.directory / version / MANIFEST_FILE).write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="upgrade nextitem"):
        registry.open(version)


def test_open_rejects_a_path(registry):
    with pytest.raises(ModelNotFoundError):
        registry.open("..")


def test_replace_activations_fails_if_the_state_has_changed(registry):
    state = registry.read_activations()
    first, second = (state.record_activation("activated", v, 1) for v in state.versions[1:3])
    assert registry.replace_activations(state, first)
    assert not registry.replace_activations(state, second)
    assert registry.read_activations() == first


def test_find_bundle_directory_accepts_a_home_a_models_directory_and_a_bundle(registry, tmp_path):
    expected = registry.directory / registry.get_current_version()
    for path in registry.directory.parent, registry.directory, expected:
        assert find_bundle_directory(path) == expected
    with pytest.raises(UserError, match="no current model"):
        find_bundle_directory(tmp_path)


def test_a_second_process_opens_a_verified_bundle_without_reading_its_files(registry, monkeypatch):
    version = registry.open(registry.get_current_version()).version
    monkeypatch.setattr("nextitem.model.bundle.bundle.compute_checksum", lambda _: "mismatch")
    assert LocalRegistry(registry.directory.parent).open(version).version == version
    (registry.directory / version / "model.onnx").touch()
    with pytest.raises(CorruptBundleError):
        LocalRegistry(registry.directory.parent).open(version)
