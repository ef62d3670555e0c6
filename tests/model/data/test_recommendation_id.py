import pytest

from nextitem.limits import MAX_ID_LENGTH
from nextitem.model.data.histories import hash_item_ids
from nextitem.model.data.recommendation_id import (
    compute_user_checksum,
    decode_recommendation_id,
    encode_recommendation_id,
)

SECRET = b"0123456789abcdef"
TYPICAL_ORIGIN = "20260301-120000-0acbf:model::home"
LONGEST_ORIGIN = f"20260301-120000-0acbf:trending:9999999999h63+500000h63:{'s' * 64}"


def encode_list(item_count, origin=TYPICAL_ORIGIN, user_id="ada"):
    items = [f"item-{index}" for index in range(item_count)]
    item_keys = hash_item_ids(items).tobytes()
    return items, encode_recommendation_id(SECRET, origin, 20_000, user_id, item_keys)


@pytest.mark.parametrize("origin", [TYPICAL_ORIGIN, LONGEST_ORIGIN])
def test_encoded_id_fits_an_event_and_contains_every_item(origin):
    for item_count in (*range(90), 200, 500):
        items, recommendation_id = encode_list(item_count, origin)
        served = decode_recommendation_id(SECRET, recommendation_id)
        assert len(recommendation_id) <= MAX_ID_LENGTH
        assert (":".join(served[:4]), served.day) == (origin, 20_000)
        assert all(map(served.contains_item, items))


@pytest.mark.parametrize(
    ("item_count", "max_rate"), [(0, 0), (10, 0.001), (70, 0.003), (100, 0.015), (500, 0.36)]
)
def test_contains_item_rarely_accepts_another_item(item_count, max_rate):
    served = decode_recommendation_id(SECRET, encode_list(item_count)[1])
    assert sum(served.contains_item(f"other-{n}") for n in range(3_000)) <= max_rate * 3_000


@pytest.mark.parametrize(
    ("user_id", "expected"), [("ada", compute_user_checksum("ada")), (None, 0)]
)
def test_decoded_id_has_the_users_checksum(user_id, expected):
    _, recommendation_id = encode_list(10, user_id=user_id)
    assert decode_recommendation_id(SECRET, recommendation_id).user_checksum == expected


def test_decode_returns_none_for_an_altered_id_or_another_secret():
    _, text = encode_list(10)
    altered = [text[:n] + chr(ord(text[n]) ^ 1) + text[n + 1 :] for n in range(len(text) - 1)]
    for invalid_id in (*altered, text[:-4], "", "preview", "a:b:c:d:é"):
        assert decode_recommendation_id(SECRET, invalid_id) is None
    assert decode_recommendation_id(SECRET[::-1], text) is None
