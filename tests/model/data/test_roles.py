import numpy as np
import pytest

from nextitem.model.data.histories import select_retained_events
from nextitem.model.data.roles import (
    EventRole,
    EventTypeMapping,
    parse_event_role,
    resolve_feedback,
)


@pytest.mark.parametrize(
    ("names", "role"),
    [
        (["Product Viewed", "view_item", "clicks", "anything else", "", None], EventRole.VIEW),
        (["Product Added", "add_to_cart", "addtocart", "AddToCart", "carts"], EventRole.CART),
        (["Order Completed", "PURCHASE", "transaction", "orders", " buy "], EventRole.PURCHASE),
        (["Product Added to Wishlist", "add-to-wishlist", "star"], EventRole.LIKE),
        (["Dislike", "not interested", "hide"], EventRole.DISLIKE),
        (["Product Removed", "remove_from_cart"], EventRole.UNDO),
        (["Order Refunded", "return"], EventRole.REFUND),
        (["Product List Viewed", "view_item_list", "Impression"], EventRole.PASSIVE),
        (["Product Impression", "unlike", "Return Requested"], EventRole.PASSIVE),
        (["ad_impression", "Unfollowed", "Review Deleted", "payment_failed"], EventRole.PASSIVE),
    ],
)
def test_get_role_ignores_case_and_separators(names, role):
    assert {EventTypeMapping().get_role(name) for name in names} == {role}


def test_mapping_adds_to_the_default_roles():
    added = {"own": EventRole.DISLIKE, "♥": EventRole.LIKE}
    mapping = EventTypeMapping({"hover", "dislike", "refund", "own"}, added)

    names = "Hover", "impression", "dislike", "refund", "OWN", "♥", "♦"
    assert [mapping.get_role(name).name for name in names] == [
        *("PASSIVE", "PASSIVE", "PASSIVE", "REFUND", "DISLIKE", "LIKE", "VIEW")
    ]
    assert mapping.is_known("Own")
    assert not mapping.is_known("red")


def test_parse_event_role_lists_the_roles_for_an_unknown_name():
    assert parse_event_role(" Like") == EventRole.LIKE
    with pytest.raises(ValueError, match="Choose from view, cart"):
        parse_event_role("love")


def resolve_with_loops(items, roles):
    is_positive, is_dislike = [role <= EventRole.LIKE for role in roles], [False] * len(roles)
    for item in set(items):
        events = [event for event, other in enumerate(items) if other == item]
        carts, purchases = [], []
        for event in events:
            role = roles[event]
            stack = carts if role in (EventRole.CART, EventRole.UNDO) else purchases
            if role in (EventRole.CART, EventRole.PURCHASE):
                stack.append(event)
            elif role in (EventRole.UNDO, EventRole.REFUND) and stack:
                is_positive[stack.pop()] = False
        last_override = max([-1, *purchases, *(e for e in events if roles[e] == EventRole.LIKE)])
        for event in events:
            is_dislike[event] = roles[event] == EventRole.DISLIKE and event > last_override
        if any(is_dislike[event] for event in events):
            for event in events:
                is_positive[event] = False
    return is_positive, is_dislike


def test_resolve_feedback_equals_a_reference():
    rng = np.random.default_rng(0)
    for size in [*range(40)] * 20:
        items = rng.integers(0, 2**64, 4, np.uint64)[rng.integers(0, 4, size)]
        probabilities = rng.dirichlet([1] * len(EventRole))
        roles = rng.choice(len(EventRole), size, p=probabilities).astype(np.uint8)

        actual = tuple(mask.tolist() for mask in resolve_feedback(items, roles))
        assert actual == resolve_with_loops(items.tolist(), roles.tolist())


def test_resolve_feedback_keeps_a_purchase_after_a_cart_removal():
    roles = np.array([EventRole.CART, EventRole.PURCHASE, EventRole.UNDO], np.uint8)

    assert resolve_feedback(np.zeros(3, int), roles)[0].tolist() == [False, True, False]


def test_select_retained_events_drops_passive_events_then_the_oldest_but_no_active_dislike():
    names = "DISLIKE DISLIKE LIKE VIEW PASSIVE VIEW VIEW VIEW PASSIVE"
    roles = np.array([EventRole[name] for name in names.split()], np.uint8)
    items = np.array([1, 2, 2, 3, 4, 5, 6, 7, 8])

    assert select_retained_events(items, roles, 8).tolist() == [0, 1, 2, 3, 5, 6, 7, 8]
    assert select_retained_events(items, roles, 4).tolist() == [0, 5, 6, 7]
