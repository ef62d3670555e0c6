"""Export and import of shelves, as a JSON file with the response body of `GET /shelves`."""

from codecs import BOM_UTF8
from pathlib import Path

from pydantic import ValidationError

from nextitem.errors import UserError
from nextitem.service.problems import convert_validation_errors
from nextitem.service.serving.shelves import ShelfConfig, ShelfList
from nextitem.service.settings import Settings
from nextitem.service.storage import open_store
from nextitem.service.storage.shelf_store import MAX_SHELVES, ShelfWriteStatus


async def export_shelves(settings: Settings, path: Path) -> int:
    """Write all shelves to `path`, and return their count."""
    async with open_store(settings) as store:
        entries = sorted((await store.shelves.get_all()).items())
    document = ShelfList(shelves=[ShelfConfig.deserialize(*entry) for entry in entries])
    text = document.model_dump_json(exclude_unset=True, by_alias=True, indent=2)
    path.write_text(text + "\n", "utf-8")
    return len(entries)


def read_shelves(path: Path) -> dict[str, ShelfConfig]:
    try:
        shelves = ShelfList.model_validate_json(path.read_bytes().removeprefix(BOM_UTF8)).shelves
    except ValidationError as error:
        detail = convert_validation_errors(error.errors()).detail
        raise UserError(f"{path} is not what `nextitem export shelves` writes. {detail}") from None
    shelves_by_name = {shelf.name: shelf for shelf in shelves if shelf.name}
    if len(shelves_by_name) < len(shelves):
        raise UserError(f"Give each shelf in {path} a unique name.")
    return shelves_by_name


async def store_shelves(settings: Settings, shelves: dict[str, ShelfConfig]) -> int:
    """Create or replace `shelves`, keep the others, and return the number written."""
    limit_error = UserError(f"At most {MAX_SHELVES} shelves can be stored. Delete some first.")
    async with open_store(settings) as store:
        if len(shelves.keys() | await store.shelves.get_all()) > MAX_SHELVES:
            raise limit_error
        for name, shelf in shelves.items():
            if await store.shelves.put_shelf(name, shelf.serialize()) is ShelfWriteStatus.FULL:
                raise limit_error
    return len(shelves)
