"""The standard names of columns and of cell values, as patterns over their normalized spelling."""

import re
from collections.abc import Sequence
from functools import lru_cache

USERS = "user|customer|cust|client|visitor|member|account|reviewer|listener|buyer"
ITEMS = "item|product|movie|article|sku|stock|book|song|track|video|content|business|venue|game"
ITEM_NOUN = "(item|product|movie|article)"
ID_SUFFIX = "(id|uuid|key|no|number|code)"
ITEM_LIST = f"{ITEM_NOUN}(s|ids|idlist|list)"
ID_NAME = ".*((?<!pa)id|key|number|code|sku|asin|isbn|gtin|ean|upc|handle|slug|ref(erence)?|phone)"

# For each role, patterns in order of preference. Two columns that match one are ambiguous.
EVENT_NAMES = {
    "item": [f"({ITEMS}){ID_SUFFIX}|(product)?sku|asin|isbn|iid|aid", ITEM_NOUN, ITEM_LIST],
    "user": [
        f"({USERS}){ID_SUFFIX}|user|customer|visitor|uid",
        f"session{ID_SUFFIX}?",
        "username|distinctid",
        "(user|customer|billing)?email(address|billing)?",
    ],
    "time": [
        "(event)?(timestamp|datetime|ts)(s|ms|utc)?|eventtime|unix(review)?time",
        "time|epoch",
        "(created|occurred|ordered|purchased|viewed|clicked)(at|on)|datecreatedgmt",
        "(event|invoice|order|purchase|transaction|review|visit)?date(time)?|datecreated",
    ],
    "type": ["(event|feedback|interaction)type", "type|event(name)?|(action|behaviou?r)(type)?"],
    "rating": ["(user|book|star|review)?rating|stars|overall|reviewscore"],
    "value": ["value|revenue|itemrevenue|productnetrevenue|linetotal"],
    "visitor": ["anonymousid|userpseudoid|domainuserid", "distinctid"],  # if the user is empty
    "anonymous": ["anonymous"],  # a flag: the user id is a visitor's
    "event_id": ["eventid"],
    "recommendation_id": ["recommendationid"],
    "order_id": ["orderid", "order(no|number)", "(invoice|transaction)(id|no|number)"],
    "quantity": ["(product|item)?(quantity|qty)(ordered)?"],
    "price": ["(product)?(unit)?price"],
    "discount": ["(line)?itemdiscount"],
    "currency": ["(order)?currency(code)?"],
    "status": ["(order|financial|payment)stat(us|e)", "status"],
    "cancelled_at": ["cancell?ed(at|on)"],
}
ITEM_ID_NAMES = [f"({ITEMS}){ID_SUFFIX}", "id", "parentasin", "sku|asin|isbn|iid", ITEM_NOUN]
ITEM_NAMES = {
    "title": [f"({ITEM_NOUN}|book)?title", f"{ITEM_NOUN}?name", ITEM_NOUN, "description"],
    "category": ["(item|(google)?product|main|sub)?(categor(y|ies)|genres?)(l?[0-9]|name)?|class"],
    "available": ["(is)?(available|instock)|availability|stockstatus"],
    "visibility": ["availablefororder"],
    "stock": ["(stock|inventory)(quantity|qty|level|count)?"],
    "published": ["(is)?(active|enabled|published|visible)|(product|item)?status"],
    "blocked": ["blocked"],
    "hidden": ["(is)?(hidden|deleted|archived|discontinued|disabled|draft|soldout|outofstock)"],
}

TRUE_WORDS = "true|t|yes|y|ja|oui|s[iíì]|sim|tak|да|wahr|vrai|verdadei?ro|vero|waar|prawda"
FALSE_WORDS = "false|f|no|n|nein|non|n[aã]o|ne[ej]|nie|нет|falsch|faux|falso|onwaar|fałsz"
# The statuses of an order. A reversed one may have been imported while it was open.
OPEN_ORDER = (
    "(partially)?(paid|shipped|fulfilled)|partiallyrefunded|completed?|delivered|success(ful)?"
    "|process(ing|ed)|pending|onhold|authori[sz]ed|approved|invoiced|confirmed|created|new|open"
)
REVERSED_ORDER = "refunded|returned|void(ed)?|expired|cancell?ed|failed"
DRAFT_ORDER = "trash|(checkout|auto)?draft"
NULL_IDS = ["\\N", "(not set)", "NULL", "#N/A"]  # as databases and other tools write a missing id
NULL_WORDS = [*NULL_IDS, "NA", "N/A", "n/a", "NaN", "nan", "NaT", "null", "None", "none", "nil"]
NULL_WORDS += ["undefined", "<NA>", "(null)", "-"]


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """`User ID`, `userId` and RecBole's `user_id:token` all become `userid`."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.strip().casefold())


def is_named(name: str, *patterns: str) -> bool:
    return re.fullmatch("|".join(patterns) or "(?!)", normalize_name(name)) is not None


def has_event_role(name: str, roles: Sequence[str] = tuple(EVENT_NAMES)) -> bool:
    return any(is_named(name, *EVENT_NAMES[role]) for role in roles)


def match_names(names: Sequence[str], patterns: Sequence[str]) -> list[int]:
    """Return the indices of the names that match the best pattern. Shorter paths come first."""

    def is_match(name: str, pattern: str) -> bool:
        *parents, key = name.split(".")  # `products.id` is also a `product_id`
        spellings = [name, key, parents[-1].removesuffix("s") + key] if parents else [name]
        return any(is_named(spelling, pattern) for spelling in spellings)

    for depth in sorted({name.count(".") for name in names}):
        level = [index for index, name in enumerate(names) if name.count(".") == depth]
        for pattern in patterns:
            if indices := [index for index in level if is_match(names[index], pattern)]:
                return indices
    return []
