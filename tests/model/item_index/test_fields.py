"""Filters, groups and numbers from the field index equal a direct evaluation of each item."""

import math
import operator
import random
import statistics
import time
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation

import numpy as np
import pytest

from nextitem.model.data.items import Item
from nextitem.model.data.tokens import get_item_price, tokenize_item
from nextitem.model.item_index.filters import (
    Filter,
    InvalidRuleError,
    compute_age_mask,
    parse_filter_expression,
)
from nextitem.model.item_index.index import ItemIndex
from nextitem.times import DAY, SECOND, UNTIMED

COMPARISONS = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt}
COMPARISONS[">="] = operator.ge
LONG_TEXT = "A long text that shares its start "
VALUES = [
    *(0, -0.0, 1, 5, "5", "5.0", " 10 ", 9.5, -3, "-3.5", ".5", "1e-05", 2**63 + 1, str(2**63)),
    *("2024-01-31", "2024-01-31T00:00:00Z", "2024-01-31T01:00:00+02:00", "1969-05-01 10:00"),
    *("Reed", "REED", "reeds", "Straße", "STRASSE", "é", "5 kg", "2024-13-01", True, "TRUE", False),
    *(LONG_TEXT + "one", LONG_TEXT.upper() + "ONE", LONG_TEXT + "two", LONG_TEXT[:16], "", None),
]
CATEGORIES = ["Sci-Fi", "sci-fi", "Drama", "1.1", "1.10", LONG_TEXT]


def parse_typed_value(value, field):
    text = str(value).strip()
    if field != "category":
        try:
            return "number", Decimal(text)
        except InvalidOperation:
            pass
        try:
            timestamp = datetime.fromisoformat(text)
            return "date", timestamp.replace(tzinfo=timestamp.tzinfo or UTC)
        except ValueError:
            pass
    return "text", text.casefold()


def get_typed_values(item, field):
    if item.deleted:
        return []
    value = {**item.attributes, "category": item.categories, "title": item.title}
    for name in field.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    elements = value if isinstance(value, list) else [value]
    return [parse_typed_value(element, field) for element in elements if element not in (None, "")]


def matches_filter(item, item_filter):
    field, comparison, texts = item_filter
    if comparison == "!=":
        return not matches_filter(item, item_filter._replace(operator="="))
    return any(
        value_type == operand_type and COMPARISONS[comparison](value, operand)
        for value_type, value in get_typed_values(item, field)
        for operand_type, operand in (parse_typed_value(text, field) for text in texts)
    )


def create_random_item(rng):
    def draw_value():
        return rng.sample(VALUES, rng.randrange(4)) if rng.random() < 0.3 else rng.choice(VALUES)

    attributes = {name: draw_value() for name in rng.sample("abc", rng.randrange(4))}
    if rng.random() < 0.3:
        attributes["size"] = {"width": draw_value()}
    return Item(
        str(rng.randrange(120)),
        rng.choice([None, "Reed", "reed", LONG_TEXT + "one", LONG_TEXT + "two"]),
        rng.sample(CATEGORIES, rng.randrange(3)),
        attributes=attributes,
        deleted=rng.random() < 0.1,
    )


def assert_field_equals_reference(fields, items, field, rng):
    rows = np.array(rng.choices(range(len(items)), k=20))
    for comparison in ("=", "!=", "<", "<=", ">", ">="):
        operands = CATEGORIES if field == "category" else VALUES[:-2]
        operands = [str(v) for v in operands if comparison in ("=", "!=") or len(str(v)) < 30]
        item_filter = Filter(field, comparison, tuple(rng.sample(operands, rng.choice([1, 1, 2]))))
        mask = fields.compute_filter_mask(item_filter)
        assert mask.tolist() == [matches_filter(item, item_filter) for item in items], item_filter
        assert fields.compute_filter_mask(item_filter, rows).tolist() == mask[rows].tolist()

    first_values = [next(iter(get_typed_values(item, field)), None) for item in items]
    codes = fields.compute_group_codes(field)
    assert (codes == -1).tolist() == [value is None for value in first_values]
    pairs = set(zip(codes.tolist(), first_values, strict=True))
    assert len(set(codes.tolist())) == len(set(first_values)) == len(pairs)
    assert fields.compute_group_codes(field, rows).tolist() == codes[rows].tolist()

    numbers = [float(v[1]) if v and v[0] == "number" else math.nan for v in first_values]
    np.testing.assert_allclose(fields.compute_numbers(field), numbers, rtol=1e-6)
    np.testing.assert_allclose(fields.compute_numbers(field, rows), np.take(numbers, rows), 1e-6)
    median = statistics.median([number for number in numbers if number > 0] or [math.nan])
    assert fields.get_median(field) == pytest.approx(median, nan_ok=True)


@pytest.mark.parametrize("seed", range(4))
def test_fields_equal_the_reference_through_updates_and_compactions(seed):
    rng, index, expected = random.Random(seed), ItemIndex(), {}
    for update_count in [100] + [rng.choice([1, 1, 2, 5, 30]) for _ in range(15)]:
        new_items = [create_random_item(rng) for _ in range(update_count)]
        index.put_items(new_items)
        expected |= {item.item_id: item for item in new_items}
        if rng.random() < 0.3:
            index = index.compact()

        items = [expected[item_id] for item_id in index.get_item_ids(range(len(index)))]
        for field in ("a", "b", "size.width", "category", "title"):
            assert_field_equals_reference(index.fields, items, field, rng)
        assert {
            name.strip().casefold(): count for name, count in index.fields.describe_categories()
        } == Counter(name for item in items for _, name in set(get_typed_values(item, "category")))
        assert {field.name: field.items for field in index.fields.describe_fields()} == {
            name: sum(bool(get_typed_values(item, name)) for item in items)
            for name in ("a", "b", "c", "size.width")
        }


def build_index(*attribute_sets):
    return ItemIndex.from_items(
        Item(str(number), attributes=attributes) for number, attributes in enumerate(attribute_sets)
    )


def test_group_codes_stay_the_same_after_other_rows_change():
    index = build_index({"brand": "b"}, {"brand": "d"})
    index.put_items([Item("new", attributes={"brand": "c"})])
    codes = index.fields.compute_group_codes("brand").tolist()

    index.put_items([Item("0", attributes={"brand": "a"}), Item("last", attributes={"brand": "C"})])

    assert index.fields.compute_group_codes("brand").tolist()[1:] == [*codes[1:], codes[2]]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("age_days<7", [True, False, False]),
        ("age_days>=7", [False, True, True]),
        ("age_days=0", [True, False, False]),
        ("age_days!=10", [True, False, True]),
    ],
)
def test_compute_age_mask_counts_from_now_and_treats_untimed_as_oldest(expression, expected):
    now = int(time.time() * SECOND)
    times = np.array([now - DAY // 2, now - 10 * DAY, UNTIMED])
    assert compute_age_mask(parse_filter_expression(expression), times).tolist() == expected


def test_require_field_rejects_an_absent_field_and_suggests_the_closest():
    index = build_index({"Price": "4.50"}, {"colour": "red"}, {"Price": 3})
    for field in ("Price", "colour", "category", "age_days"):
        index.fields.require_field(field)
    with pytest.raises(InvalidRuleError, match="Did you mean 'Price'"):
        index.fields.require_field("prise")
    index.put_items([Item("1")])
    with pytest.raises(InvalidRuleError, match="No item has the field 'colour'"):
        index.fields.require_field("colour")


def test_require_attribute_accepts_objects_and_their_members():
    fields = build_index({"prices": {"DE": 5}}).fields
    fields.require_attribute("prices")
    fields.require_attribute("prices.DE")
    with pytest.raises(InvalidRuleError, match=r"Did you mean 'prices\.DE'"):
        fields.require_attribute("prices.FR")


def test_require_numeric_field_rejects_text():
    fields = build_index({"margin": "4.50", "brand": "Reed"}).fields
    fields.require_numeric_field("margin")
    with pytest.raises(InvalidRuleError, match="number in the field 'brand'"):
        fields.require_numeric_field("brand")


def test_validate_filter_rejects_an_ordering_with_a_value_of_another_type():
    fields = build_index({"price": 4, "brand": "Reed"}).fields
    fields.validate_filter(parse_filter_expression("brand<s"))
    for expression in ("price<cheap", "price<5 or 1=1", "brand>5", f"brand<{LONG_TEXT}"):
        with pytest.raises(InvalidRuleError):
            fields.validate_filter(parse_filter_expression(expression))


PRICES = {
    15: ["15.00 USD", "$15.00", "usd 15", "US $15", "$15.00 CAD", "15€", "CHF 15.-", "15,- kr"],
    12.99: ["12,99", "12,99\u00a0€", "R$ 12,99", "12.99zł", " £12.99 "],
    0.125: ["$0.125", "0,125"],
    1299: ["£1,299.00", "1,299", "1.299,00 EUR", "1.299 €", "1 299,00 kr.", "CHF 1'299.00"],
    129999: ["₹1,29,999", "Rs. 1,29,999.00", "Rp129.999", "129,999円"],
}


@pytest.mark.parametrize("amount", PRICES)
def test_a_formatted_price_is_indexed_as_a_number(amount):
    attribute_sets = [{"price": price} for price in (amount, *PRICES[amount])]
    fields = build_index(*attribute_sets).fields
    assert fields.describe_fields() == [("price", "number", len(attribute_sets), 1)]
    assert fields.compute_filter_mask(parse_filter_expression(f"price<={amount}")).all()
    assert not fields.compute_filter_mask(parse_filter_expression(f"price<${amount}")).any()
    items = [Item("", attributes=attributes) for attributes in attribute_sets]
    assert set(map(get_item_price, items)) == {amount}
    assert len({tuple(tokenize_item(item)) for item in items}) == 1


@pytest.mark.parametrize(
    "text",
    ["500 GSM", "ABC 123", "6 ft", "1.2.3", "10.0.100.200", "555 123", "1,2,3", "$5-$9", "$"],
)
def test_other_text_with_digits_is_indexed_as_text(text):
    assert build_index({"code": text}).fields.describe_fields()[0].type == "text"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (" Variant Price <= 5 ", ("Variant Price", "<=", ("5",))),
        ("brand!=Reed| Oak", ("brand", "!=", ("Reed", "Oak"))),
        (r"size=S\|M|\<5", ("size", "=", ("S|M", "<5"))),
        ("category=Clothing > Hats", ("category", "=", ("Clothing > Hats",))),
        ("url=a?b=c", ("url", "=", ("a?b=c",))),
    ],
)
def test_parse_filter_expression_returns_field_operator_and_values(expression, expected):
    assert parse_filter_expression(expression) == expected


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("price", "no operator"),
        ("<5", "no field"),
        ("price==5", "operator =="),
        ("price=>5", "operator =>"),
        ("price<", "empty value"),
        ("brand=a|", "empty value"),
        ("brand=|a", "empty value"),
        ("age_days<soon", "number of days"),
        ("a=" + "|".join("b" * 101), "at most 100 values"),
        ("a=" + "b" * 2000, "at most 2,000 characters"),
    ],
)
def test_parse_filter_expression_names_the_error(expression, message):
    with pytest.raises(InvalidRuleError, match=message):
        parse_filter_expression(expression)
