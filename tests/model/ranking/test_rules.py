"""Every rule at once, against a plain reference."""

import math
import random
import time
from collections import Counter

import pytest
from cyclic_dataset import ITEMS, NOW, create_random_scorers, rank_history, set_popularity

from nextitem.model.data.histories import History, hash_item_ids
from nextitem.model.data.items import Item
from nextitem.model.item_index.filters import parse_filter_expression
from nextitem.model.ranking.query import Boost, Pin, Query
from nextitem.model.recommender import Recommender
from nextitem.times import DAY, SECOND

ITEM_IDS = [*ITEMS, "new1", "new2"]


def create_random_catalogue(rng):
    def create_item(item_id):
        family = {"family": rng.randrange(len(ITEM_IDS) // 3)} if rng.random() < 0.8 else {}
        attributes = {"cost": rng.randrange(10), **family}
        categories, draw = rng.sample("abcd", rng.randrange(3)), rng.random()
        return Item(item_id, None, categories, draw > 0.1, attributes, blocked=draw > 0.9)

    return {item_id: create_item(item_id) for item_id in ITEM_IDS}


def compute_expected_list(items, scores, history_ids, excluded_ids, query):
    """Return the ids of all pages, given every item's score."""

    def is_allowed(item):
        return (
            item.is_listable
            and all(item.attributes["cost"] < int(rule.values[0]) for rule in query.filters)
            and (not query.categories or {*query.categories} & {*item.categories})
            and (query.candidates is None or item.item_id in query.candidates)
            and item.item_id not in excluded_ids
        )

    used_values = set()

    def try_take(item_id):
        family = items[item_id].attributes.get("family") if query.distinct else None
        values = {item_id, family} - {None}
        return not used_values & values and not used_values.update(values)

    def get_boosted_score(item_id):
        is_boosted = items[item_id].attributes["cost"] == 3
        return scores[item_id] + is_boosted * sum(math.log(boost.factor) for boost in query.boosts)

    pins = sorted(query.pins, key=lambda pin: pin.position)
    pins = [pin for pin in pins if is_allowed(items[pin.item_id]) and try_take(pin.item_id)]
    listed_ids = [
        item_id
        for item_id in sorted(scores, key=get_boosted_score, reverse=True)
        if query.seen in ("include", "only" if item_id in history_ids else "exclude")
        if is_allowed(items[item_id]) and try_take(item_id)
    ]
    position = -1
    for pin in pins:
        position = max(pin.position - 1, position + 1)
        listed_ids.insert(position, pin.item_id)
    return listed_ids


@pytest.mark.parametrize("seed", range(6))
def test_pages_concatenate_to_the_best_items_that_the_rules_allow(bundle, seed):
    rng = random.Random(seed)
    items = create_random_catalogue(rng)
    recommender, unrestricted = (
        Recommender(bundle if seed else None).create_variant("full", create_random_scorers())
        for _ in range(2)
    )
    recommender.update_catalogue(create_random_catalogue(rng).values())
    rank_history(recommender)
    recommender.update_catalogue(items.values())
    unrestricted.update_catalogue(
        item._replace(available=True, blocked=False) for item in items.values()
    )

    def sample_ids(limit):
        return rng.sample(ITEM_IDS, rng.randrange(limit))

    for _ in range(40):
        viewed_ids, disliked_ids, excluded_ids = sample_ids(30), sample_ids(3), sample_ids(5)
        history_ids = [item_id for item_id in viewed_ids if item_id not in disliked_ids]
        boost = Boost((parse_filter_expression("cost=3"),), rng.choice([0.1, 9]))
        query = Query(
            History.from_item_ids(viewed_ids, NOW)._replace(disliked=hash_item_ids(disliked_ids)),
            k=rng.choice([3, 7, 50]),
            categories=rng.sample("abcdz", rng.randrange(3)),
            exclude=hash_item_ids(excluded_ids),
            seen=rng.choice(["include", "exclude", "only"]),
            candidates=rng.choice([None, None, sample_ids(20)]),
            filters=rng.choice([(), (parse_filter_expression(f"cost<{rng.randrange(10)}"),)]),
            distinct=rng.choice([None, "family"]),
            pins=tuple(Pin(item_id, rng.randrange(1, 9)) for item_id in sample_ids(4)),
            boosts=rng.choice([(), (boost,)]),
        )
        seen = "only" if query.seen == "only" else "include"
        full_ranking = rank_history(unrestricted, history_ids, k=50, seen=seen)
        scores = dict(zip(full_ranking.item_ids, full_ranking.scores, strict=True))
        expected_ids = compute_expected_list(
            items, scores, history_ids, disliked_ids + excluded_ids, query
        )
        listed_ids, has_more = [], True
        while has_more:
            (page,) = recommender.rank([query._replace(served=hash_item_ids(listed_ids))])
            listed_ids, has_more = listed_ids + page.item_ids, page.has_more
            assert len(page.item_ids) == query.k or not has_more
        for actual, expected in zip(listed_ids, expected_ids, strict=True):
            assert actual == expected or scores[actual] == pytest.approx(scores[expected], abs=2e-4)


@pytest.fixture(scope="module")
def large_recommender(bundle):
    """It has far more items than candidates. All but the last 19 are of one family."""
    recommender, item_ids = Recommender(bundle), [f"p{number}" for number in range(6000)]
    set_popularity(recommender, [(item_id, NOW) for item_id in item_ids * 2 + item_ids[:3000] * 30])
    recommender.update_catalogue(
        Item(item_id, attributes={"n": n, "family": max(n, 5980)})
        for n, item_id in [*enumerate(item_ids), *((0, item_id) for item_id in ITEMS)]
    )
    return recommender


@pytest.mark.parametrize(
    ("rules", "expected_count", "has_more"),
    [
        ({"k": 500}, 500, True),
        ({"k": 500, "filters": (parse_filter_expression("n>=5500"),)}, 500, False),
        (
            {
                "exclude": hash_item_ids(f"p{n}" for n in range(5995)),
                "filters": (parse_filter_expression("n>0"),),
            },
            5,
            False,
        ),
        ({"k": 10, "distinct": "family"}, 10, True),
        ({"k": 30, "distinct": "family", "diversity": 0.5}, 20, False),
    ],
)
def test_rules_apply_before_the_list_is_cut(large_recommender, rules, expected_count, has_more):
    ranking = rank_history(large_recommender, ITEMS[3:7], **rules)
    assert (len({*ranking.item_ids}), ranking.has_more) == (expected_count, has_more)


def test_a_boost_retrieves_items_that_would_be_no_candidates(large_recommender):
    boosts = (Boost((parse_filter_expression("n>5996"),), 1e30),)
    ranking = rank_history(large_recommender, ITEMS[3:7], k=3, boosts=boosts)
    assert {*ranking.item_ids} == {"p5997", "p5998", "p5999"}


def test_a_pin_for_a_later_page_is_not_listed_while_other_groups_are_left(large_recommender):
    pins = tuple(Pin(f"p{5990 + n}", 11 + n) for n in range(4))
    ranking = rank_history(large_recommender, ITEMS[3:7], k=4, distinct="family", pins=pins)
    assert len({*ranking.item_ids} - {pin.item_id for pin in pins}) == 4


def test_diversity_prefers_items_unlike_those_listed():
    recommender, titles = Recommender(None), ["bag", "mug", "rug", "lamp"]
    items = [Item(f"{title} {n}", title) for title in titles for n in range(6)]
    recommender.update_catalogue(items)
    set_popularity(
        recommender, [(item.item_id, NOW) for n, item in enumerate(items) for _ in range(60 - n)]
    )
    lists = [rank_history(recommender, k=4, diversity=diversity).item_ids for diversity in (0, 0.5)]
    assert lists == [[f"bag {n}" for n in range(4)], [f"{title} 0" for title in titles]]


def test_explore_shows_every_cold_item_to_users_of_similar_items(bundle):
    recommender, types = Recommender(bundle), {f"new {n}": n % 4 for n in range(12)}
    recommender.update_catalogue(Item(item_id, f"type{n // 10}") for n, item_id in enumerate(ITEMS))
    recommender.update_catalogue(Item(item_id, f"type{n}") for item_id, n in types.items())
    rng, shown_ids = random.Random(0), set()
    for user in range(300):
        history = rng.sample(ITEMS[user % 4 * 10 :][:10], rng.randrange(2, 8))
        ranking = rank_history(recommender, history, explore=0.1, explain=True)
        placements = [explanation.placement for explanation in ranking.explanations]
        assert placements == [None] * 9 + ["explore"]
        assert types[ranking.item_ids[-1]] == user % 4
        shown_ids.add(ranking.item_ids[-1])
    assert shown_ids == {*types}


@pytest.mark.parametrize("catalogue_age", [SECOND, 90 * DAY])
def test_explore_shows_new_items_before_dead_stock(bundle, catalogue_age):
    """The catalogue was loaded after the shop's events, and the new items arrived after that."""
    recommender, now = Recommender(bundle), int(time.time() * SECOND)
    dead_ids, new_ids = [f"dead {n}" for n in range(900)], [f"new {n}" for n in range(4)]
    set_popularity(recommender, [(item_id, NOW) for item_id in ITEMS * 9 + dead_ids[:300]])
    recommender.update_catalogue(
        Item(item_id, f"type{n % 40}", added=now - catalogue_age)
        for n, item_id in enumerate(ITEMS + dead_ids)
    )
    assert rank_history(recommender, ITEMS[:3], explore=0.1).item_ids[-1] in dead_ids
    recommender.update_catalogue(Item(item_id, "lantern", added=now) for item_id in new_ids)
    histories = [ITEMS[start : start + 3] for start in range(37)]
    shown = Counter(rank_history(recommender, ids, explore=0.1).item_ids[-1] for ids in histories)
    assert {*shown} == {*new_ids}
    ranking = rank_history(recommender, ITEMS[:3], explore=0.1, exclude=hash_item_ids(new_ids))
    assert ranking.item_ids[-1] in dead_ids


def test_explore_skips_uncatalogued_ids_with_one_user():
    recommender = Recommender(None, catalogue_only=False)
    item_ids = ITEMS * 9 + [f"invented {n}" for n in range(2000)]
    set_popularity(recommender, [(item_id, NOW) for item_id in item_ids])
    recommender.update_catalogue([Item("new", "lantern")])
    assert rank_history(recommender, explore=0.1).item_ids[-1] == "new"
