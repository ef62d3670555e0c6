"""Parses numbers and formatted prices."""

import re

_MAX_PRICE_LENGTH = 32  # characters
_EARLY_DIGIT_PATTERN = re.compile(r"\D{0,6}\d")  # rejects most other text quickly

# An exponent needs its sign, as 12E3 is more often a product code than a number.
_NUMBER_PATTERN = re.compile(
    r"[+-]?(?:(\d{1,30})|(?:\d{1,30}\.?\d*|\.\d+)(?:[eE][+-]\d{1,3})?)", re.ASCII
)

# Not any three letters, or "500 GSM" and "ABC 123" would be prices.
_CURRENCY_CODES = (
    "AED|ARS|AUD|BDT|BGN|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|ISK|JPY|"
    "KES|KRW|KZT|LKR|MAD|MXN|MYR|NGN|NOK|NZD|PEN|PHP|PKR|PLN|QAR|RMB|RON|RSD|RUB|SAR|SEK|SGD|THB|"
    "TRY|TWD|UAH|USD|VND|ZAR"
)
_CURRENCY_SYMBOLS = (
    r"(?:[A-Z]{1,2} ?)?\$|[£¥฿￥\u20a0-\u20c0円元원]|(?:kr|zł|Kč|lei|Rs|Rp|руб|грн)\.?"  # noqa: RUF001
)
_PRICE_PATTERN = re.compile(
    rf"(?P<minus>-?)(?P<before>{_CURRENCY_CODES}|{_CURRENCY_SYMBOLS})?\s*"
    r"(?P<digits>[0-9]+(?:[.,'\u2019\s][0-9]+)*)(?:[.,]-)?"
    rf"\s*(?P<after>{_CURRENCY_CODES}|{_CURRENCY_SYMBOLS})?",
    re.IGNORECASE,
)
# Digit groups have three digits, or two in India. The decimal separator differs from theirs.
_GROUPED_PATTERN = re.compile(r"([1-9]\d{0,2}(\D)(?:\d{2,3}\2)*\d{3})(?:(?!\2)[.,](\d+))?")


def parse_number(text: str) -> float | None:
    if match := _NUMBER_PATTERN.fullmatch(text):
        return int(text) if match[1] else float(text)
    return None


def parse_amount(text: str) -> float | None:
    """Parse a number, or a price such as `15.00 USD`, `£1,299.00` or `12,99`, or return None."""
    if not _EARLY_DIGIT_PATTERN.match(text):
        return None
    if (number := parse_number(text)) is not None:
        return number
    if len(text) > _MAX_PRICE_LENGTH or not (price := _PRICE_PATTERN.fullmatch(text)):
        return None
    digits = price["digits"]
    if not (price["before"] or price["after"] or "," in digits):
        return None  # a version, a date or a telephone number
    if grouped := _GROUPED_PATTERN.fullmatch(digits):
        digits = f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}"
    return parse_number(price["minus"] + digits.replace(",", "."))
