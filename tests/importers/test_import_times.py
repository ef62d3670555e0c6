import random
import time
from datetime import UTC, datetime, timedelta, timezone

import pytest

from nextitem.errors import UserError
from nextitem.times import SECOND, UNTIMED, parse_event_timestamp

INSTANT = datetime(2024, 1, 31, 14, 30, 5, tzinfo=UTC)
T = int(INSTANT.timestamp()) * SECOND
MIDNIGHT = T - (14 * 3600 + 30 * 60 + 5) * SECOND


@pytest.fixture
def parse_times(read_times):
    def parse_times(*values, **options):
        rows = "".join(f'{index:03},item,"{value}"\n' for index, value in enumerate(values))
        return [micros for _, _, micros in read_times("user,item,time\n" + rows, **options)]

    return parse_times


def test_spellings_of_one_instant_give_one_time(parse_times):
    spellings = [
        "1706711405",
        "1706711405.0",
        "1706711405000",
        "1.706711405e9",
        "2024-01-31T14:30:05",
        "2024-01-31 14:30:05Z",
        "2024-01-31T16:30:05+02:00",
        "2024-01-31 09:00:05 -0530",
        "2024-01-31 15:30:05+01",
        " 2024-01-31 14:30:05 UTC ",
        "20240131T143005Z",
        "2024/01/31 14:30:05",
        "31/01/2024 14:30:05",
        "31.1.24 14:30:05",
        "31 Jan 2024 14:30:05",
        "January 31st, 2024 at 2:30:05\u202fPM",
        "Wed, 31 Jan 2024 14:30:05 GMT",
        "Wed Jan 31 14:30:05 +0000 2024",
        "Wed Jan 31 2024 15:30:05 GMT+0100 (Central European Standard Time)",
        "2024-01-31 15:30:05 +0100 CET",
        "31/Jan/2024:14:30:05 +0000",
    ]
    assert dict(zip(spellings, parse_times(*spellings), strict=True)) == dict.fromkeys(spellings, T)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("1706711405.123456", T + 123_456),
        ("1706711405123.5", T + 123_500),
        ("1706711405123456", T + 123_456),
        ("1706711405123456000", T + 123_456),
        ("2024-01-31 14:30:05,25", T + 250_000),
        ("1/31/2024 12:00 am", MIDNIGHT),
        ("2024-01-31", MIDNIGHT),
        ("20240131", MIDNIGHT),
        ("20240131143005", T),
        ("45322.604225", T),
        ("3", 3 * SECOND),
    ],
)
def test_units_and_fractions_are_kept(parse_times, value, expected):
    assert parse_times(value) == [expected]


@pytest.mark.parametrize(
    "format_time", [str, lambda s: s * 1000, lambda s: INSTANT + timedelta(0, s)]
)
def test_shuffled_rows_one_second_apart_are_put_in_order(read_times, format_time):
    base = 0 if isinstance(format_time(0), datetime) else T // SECOND
    rows = [f"u,{step},{format_time(base + step)}\n" for step in range(50)]
    random.Random(0).shuffle(rows)
    expected = [("u", str(step), T + step * SECOND) for step in range(50)]
    assert read_times("user,item,time\n" + "".join(rows)) == expected


def test_the_whole_column_settles_day_or_month_first(parse_times):
    february_1, january_2 = parse_times("2024-02-01", "2024-01-02")
    assert parse_times(*["01/02/2024"] * 99, "31/01/2024")[0] == february_1
    assert parse_times(*["01/02/2024"] * 99, "01/31/2024")[0] == january_2
    assert parse_times("01/02/2024", date_order="dmy") == [february_1]
    with pytest.raises(UserError, match=r"ambiguous: '01/02/2024' \(.*line 2\).*--date-order"):
        parse_times("01/02/2024", "03/04/2024")
    with pytest.raises(UserError, match="disagree"):
        parse_times("13/02/2024", "02/13/2024")


def test_the_zone_applies_only_to_times_that_state_none(parse_times):
    local = parse_times("2024-01-31 15:30:05", "31/01/2024 15:30:05", timezone="Europe/Paris")
    with_zone = parse_times("1706711405", "2024-01-31T14:30:05Z", timezone="Europe/Paris")
    assert local == with_zone == [T, T]
    assert parse_times("2024-07-01 02:00", timezone="Europe/Paris") == parse_times("2024-07-01")


def test_a_date_column_and_a_clock_column_make_one_time(read_times):
    assert read_times("user,item,Date,Time\nu,i,2024-01-31,14:30:05\n") == [("u", "i", T)]


def test_missing_times_are_untimed(parse_times):
    assert parse_times("", "NA", "1706711405") == [UNTIMED, UNTIMED, T]


def test_a_clock_may_be_somewhat_ahead(parse_times):
    soon = int(time.time()) + 3600
    assert parse_times(soon) == [soon * SECOND]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("2999-01-01", "in the future"),
        ("99999999999", "in the future"),
        ("1706711405000000", "in the future"),
        ("1.70671E+12", "lost digits"),
        *[
            (value, "is not a time")
            for value in (
                "soon",
                "inf",
                "1e30",
                "0001-01-01",
                "2024-02-30",
                "31/13/2024",
                "2024-01-31 14:30:05 PM",
                "2024-01-31 14:30:05 IST",
            )
        ],
    ],
)
def test_a_wrong_time_names_its_line_and_value(parse_times, value, message):
    with pytest.raises(UserError, match=f"line 3: .*{message}") as error:
        parse_times("1706711405", value)
    assert value in str(error.value)


@pytest.mark.parametrize("zone", ["UTC+05:30", "+05:30", "BST", "EST", "Europe/%"])
def test_a_zone_must_be_a_name(parse_times, zone):
    with pytest.raises(UserError, match="is not the name of a zone"):
        parse_times("2024-01-31 14:30:05", timezone=zone)


def test_counters_that_pass_through_dates_keep_their_order(parse_times):
    counters = [5, 20_240_131, 20_240_132]
    assert parse_times(*counters) == [count * SECOND for count in counters]


@pytest.mark.parametrize("seed", range(3))
def test_a_time_means_the_same_in_a_file_as_over_http(parse_times, seed):
    generator = random.Random(seed)

    def generate_value():
        instant = INSTANT - timedelta(microseconds=generator.randrange(40 * 365 * 86_400 * SECOND))
        zoned = instant.astimezone(timezone(timedelta(minutes=15 * generator.randrange(-48, 56))))
        seconds = instant.timestamp()
        return generator.choice(
            [
                *(int(seconds), seconds, round(seconds, 3), int(seconds * 1000), str(int(seconds))),
                *(int(f"{instant:%Y%m%d}"), f"{instant:%Y%m%d}", int(f"{instant:%Y%m%d%H%M%S}")),
                zoned.isoformat(
                    generator.choice("T "), generator.choice(["minutes", "seconds", "auto"])
                ),
                *(
                    f"{instant:%F}",
                    f"{instant:%FT%T}",
                    f"{instant:%FT%T.%f}789Z",
                    f"{zoned:%FT%T%z}",
                ),
                f"{instant:%Y%m%dT%H%M%SZ}",
            ]
        )

    values = [generate_value() for _ in range(500)]
    assert parse_times(*values) == list(map(parse_event_timestamp, values))


def test_an_order_date_and_an_order_time_make_one_time(read_times):
    text = "user,item,order_date,order_time\nu,i,31.01.2024,14:30:05\n"
    assert read_times(text, event_type="purchase") == [("u", "i", T)]


def test_a_spreadsheet_day_number_may_have_a_decimal_comma(parse_times):
    assert parse_times("45322,604225") == [T]
