"""`GET /reports`, over counts that are written straight to the store."""

import asyncio
import csv
from collections import Counter, defaultdict
from datetime import date, timedelta
from itertools import combinations
from random import Random

import pytest
from harness import generate_unique_id

from nextitem.model.aggregation.revenue import MONEY_UNIT, CounterKey
from nextitem.service.analytics.attribution import open_attribution
from nextitem.service.analytics.reports import Totals
from nextitem.service.settings import Settings
from nextitem.service.storage import open_store
from nextitem.service.storage.counter_store import RETENTION_DAYS, get_current_day

TODAY = get_current_day()
COUNT_MEASURES = ("lists", "clicks", "purchases", "refunds")
DIMENSIONS = ("day", "week", "shelf")


def to_date(day):
    return date(1970, 1, 1) + timedelta(day)


def generate_counts():
    random, counts = Random(0), Counter()
    for _ in range(3_000):
        day, shelf = TODAY - random.randrange(800), random.choice(["a", "b", "/similar"])
        counts[CounterKey(random.choice(COUNT_MEASURES), day, shelf)] += random.randrange(1, 99)
        measure = random.choice(["purchased_value", "refunded_value"])
        key = CounterKey(measure, day, shelf, random.choice(["", "EUR", "JPY"]))
        counts[key] += random.randrange(1, 10**9)
    return counts


COUNTS = generate_counts()


def compute_expected_rows(first_day, last_day, dimensions):
    sums = defaultdict(Counter)
    for key, count in COUNTS.items():
        if max(first_day, TODAY - RETENTION_DAYS) <= key.day <= last_day:
            day = to_date(key.day)
            monday = date.fromisocalendar(*day.isocalendar()[:2], 1)
            labels = {"day": str(day), "week": str(monday), "shelf": key.shelf}
            name = key.measure if key.measure in COUNT_MEASURES else key.currency or "EUR"
            sign = -1 if key.measure == "refunded_value" else 1
            sums[tuple(labels[dimension] for dimension in dimensions)][name] += sign * count
    return [
        dict(zip(dimensions, labels, strict=True))
        | {measure: row[measure] for measure in COUNT_MEASURES}
        | {"revenue": row["EUR"] / MONEY_UNIT}
        | {"revenue_by_currency": {c: row[c] / MONEY_UNIT for c in ("EUR", "JPY") if row[c]}}
        for labels, row in sorted(sums.items())
    ]


@pytest.fixture(scope="module")
def server(create_service, shared_redis, tmp_path_factory):
    home = tmp_path_factory.mktemp("reports") / "home"
    options = {"redis_url": shared_redis.url, "key_prefix": generate_unique_id("t")}
    settings = Settings(home=home, **options)

    async def write_counts():
        async with open_store(settings) as store, open_attribution(settings, store):
            await store.counters.increment(COUNTS)

    asyncio.run(write_counts())
    with create_service(home, currency="EUR", **options) as server:
        yield server


@pytest.mark.parametrize("dimensions", [c for n in range(4) for c in combinations(DIMENSIONS, n)])
@pytest.mark.parametrize(("first_age", "last_age"), [(900, -5), (300, 40), (9, 0)])
def test_report_equals_a_plain_sum(server, dimensions, first_age, last_age):
    first_day, last_day = TODAY - first_age, TODAY - last_age
    period = {"from": str(to_date(first_day)), "to": str(to_date(last_day))}
    report = server.get("/reports", group_by=dimensions, **period)
    assert report == {
        "currency": "EUR",
        "rows": compute_expected_rows(first_day, last_day, dimensions),
    }


def test_report_covers_30_days_by_default(server):
    rows = server.get("/reports", to=str(to_date(TODAY)))["rows"]
    assert rows == compute_expected_rows(TODAY - 29, TODAY, ())


@pytest.mark.parametrize("day", ["0001-01-01", "9999-12-31"])
def test_report_outside_the_retention_period_is_empty(server, day):
    assert server.get("/reports", to=day, group_by="day")["rows"] == []
    [row] = server.get("/reports", to=day)["rows"]
    assert not any(row.values())


def test_csv_report_has_the_json_rows_and_a_column_for_each_currency(server):
    parameters = {"group_by": ["day", "shelf"], "to": str(to_date(TODAY))}
    expected = server.get("/reports", **parameters)["rows"]
    for row in expected:
        amounts = row.pop("revenue_by_currency")
        row |= {f"revenue_{code}": amounts.get(code, 0.0) for code in ("EUR", "JPY")}
    response = server.http.get("/reports", params=parameters | {"format": "csv"})
    assert response.headers["content-type"].startswith("text/csv")
    rows = list(csv.DictReader(response.text.splitlines()))
    assert rows == [{name: str(value) for name, value in row.items()} for row in expected]


@pytest.mark.parametrize(
    "query", ["from=2027-02-01&to=2027-01-31", "from=yesterday", "group_by=month", "format=xml"]
)
def test_report_rejects_an_invalid_parameter(server, query):
    response = server.http.get(f"/reports?{query}")
    assert response.status_code == 422
    assert response.json()["detail"].startswith(query.partition("=")[0])


def test_list_outdated_keys_returns_old_models_and_surplus_deleted_shelves():
    counts = {CounterKey("lists", model=f"v{n:03}:model"): 1 for n in range(102)}
    counts |= {CounterKey("lists", shelf=f"s{n}"): n + 1 for n in range(202)}
    counts[CounterKey("lists", shelf="/together")] = 1
    assert set(Totals(counts, None).list_outdated_keys({"s0"})) == {
        CounterKey("lists", model="v000:model"),
        CounterKey("lists", model="v001:model"),
        CounterKey("lists", shelf="s1"),
    }
