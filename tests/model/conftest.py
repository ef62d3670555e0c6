import pytest
from cyclic_dataset import ITEMS

from nextitem.model.bundle.registry import LocalRegistry


@pytest.fixture(scope="session")
def bundle(make_model, tmp_path_factory):
    """A model of users who each go through 12 consecutive items of the cycle."""
    home = tmp_path_factory.mktemp("home")
    make_model(home, [[ITEMS[(start + step) % 40] for step in range(12)] for start in range(200)])
    return LocalRegistry(home).open(LocalRegistry(home).get_current_version())
