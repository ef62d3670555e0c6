"""With NEXTITEM_SYNC_SECONDS=0, a list reflects every event that its worker has acknowledged."""

from harness import get_item_ids


def test_every_list_follows_everyones_events_in_a_large_catalogue(create_service, tmp_path):
    with create_service(tmp_path / "home", sync_seconds=0, catalogue_only=0) as server:
        for start in range(0, 25_000, 5_000):
            server.put_items(*({"item_id": f"item{n}"} for n in range(start, start + 5_000)))
        for n in range(20):
            item = f"item{n}"
            server.post("/events", [{"user_id": f"{n}-{u}", "item_id": item} for u in range(n + 1)])
            assert get_item_ids(server.get("/trending", k=1)) == [item]
