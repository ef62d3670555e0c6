"""The role of each event type, and how negative events cancel earlier positive ones."""

import re
from collections.abc import Collection, Mapping
from enum import IntEnum
from functools import lru_cache
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from nextitem.model.arrays import Mask

EventRoles = NDArray[np.uint8]  # of EventRole


class EventRole(IntEnum):
    """Roles up to LIKE are positive feedback. Bundles store the numbers."""

    VIEW = 0
    CART = 1
    PURCHASE = 2
    LIKE = 3
    DISLIKE = 4
    UNDO = 5  # a removal from the cart
    PASSIVE = 6  # stored but not used as feedback, such as an impression
    REFUND = 7


# The names of Segment, GA4, RetailRocket, OTTO, Gorse and Taobao, and their common synonyms.
DEFAULT_EVENT_TYPES = {
    EventRole.VIEW: """
        view views viewed click clicks clicked read watch play listen rating rate pv detail
        page_view product_view view_item select_item select_content select_promotion
        share product_viewed product_clicked product_shared product_reviewed promotion_clicked
        viewed_product detail_page_view
    """,
    EventRole.CART: """
        cart carts basket add_to_cart added_to_cart add_cart cart_add add_to_basket add_to_bag
        product_added product_added_to_cart wishlist_product_added_to_cart
        checkout begin_checkout checkout_started add_shipping_info add_payment_info
        added_product start_checkout started_checkout initiate_checkout
    """,
    EventRole.PURCHASE: """
        purchase purchases purchased buy bought order orders ordered transaction
        order_completed completed_order checkout_completed placed_order ordered_product
        product_purchased ecommerce_purchase in_app_purchase purchase_complete order_placed
    """,
    EventRole.LIKE: """
        like likes liked star fav favorite favourite bookmark thumbs_up upvote
        wishlist add_to_wishlist product_added_to_wishlist
    """,
    EventRole.DISLIKE: """
        dislike dislikes disliked thumbs_down downvote not_interested hide hidden product_hidden
    """,
    EventRole.UNDO: """
        remove_from_cart removed_from_cart cart_remove remove_from_basket remove_from_bag
        product_removed product_removed_from_cart removed_product
    """,
    EventRole.REFUND: """
        refund refunded return returned product_refunded product_returned order_refunded
        refunded_order order_returned order_cancelled order_canceled cancelled_order canceled_order
        cancel_order
    """,
    EventRole.PASSIVE: """
        impression impressions product_impression unlike unliked return_requested
        list_view view_item_list view_promotion view_search_results view_cart
        product_list_viewed product_list_filtered products_searched promotion_viewed
        cart_viewed cart_shared order_updated remove_from_wishlist product_removed_from_wishlist
        category_page_view shopping_cart_page_view collection_viewed viewed_product_category
    """,
}

_SEPARATORS = re.compile(r"[\W_]+")
# An unknown type that contains one of these stems is probably not positive feedback.
_NON_POSITIVE_STEMS = re.compile(
    "impression|dislik|hide|hidden|remov|delet|cancel|refund|return(?!ing)|dismiss|skip|reject|fail"
    "|un(lik|fav|follow|sav|star|subscrib|bookmark)"
)


@lru_cache(maxsize=1024)
def _normalize_type_name(name: str) -> str:
    """Map `Add To Cart`, `add_to_cart` and `addToCart` to one name."""
    return _SEPARATORS.sub("", name.casefold()) or name


@lru_cache(maxsize=1024)
def _infer_role(normalized_name: str) -> EventRole:
    return EventRole.PASSIVE if _NON_POSITIVE_STEMS.search(normalized_name) else EventRole.VIEW


def parse_event_role(name: str) -> EventRole:
    """Raises ValueError, with the valid names, if `name` is not a role."""
    try:
        return EventRole[name.strip().upper()]
    except KeyError:
        choices = ", ".join(role.name.lower() for role in EventRole)
        raise ValueError(f"'{name}' is not a role. Choose from {choices}") from None


class EventTypeMapping:
    """Maps event types to roles.

    An unknown type is a view, unless its name suggests a negative action, which makes it passive.

    Args:
        ignored: Types to make passive. A cart removal or a refund keeps its role, since it is
            already not positive feedback.
        added: Roles for further types. They take precedence over `ignored` and the defaults.
    """

    def __init__(
        self, ignored: Collection[str] = (), added: Mapping[str, EventRole] = MappingProxyType({})
    ) -> None:
        self.role_by_name = {
            name: role for role, names in DEFAULT_EVENT_TYPES.items() for name in names.split()
        }
        self._roles = {_normalize_type_name(name): role for name, role in self.role_by_name.items()}
        passive = {
            name: EventRole.PASSIVE
            for name in sorted(ignored)
            if self.get_role(name) not in (EventRole.UNDO, EventRole.REFUND)
        }
        for name, role in (passive | dict(added)).items():
            self.role_by_name[name] = self._roles[_normalize_type_name(name)] = role

    def get_role(self, event_type: str | None) -> EventRole:
        name = _normalize_type_name(event_type or "")
        role = self._roles.get(name)
        return _infer_role(name) if role is None else role

    def is_known(self, event_type: str) -> bool:
        """Whether the defaults or the settings name `event_type`."""
        return _normalize_type_name(event_type) in self._roles


def resolve_feedback(items: NDArray[np.integer], roles: EventRoles) -> tuple[Mask, Mask]:
    """Return which events remain positive feedback, and which dislikes remain in effect.

    A cart removal cancels the latest remaining cart event of its item, and a refund the latest
    remaining purchase. A dislike cancels all events of its item, unless a like or a remaining
    purchase follows it.

    Args:
        items: [events], in time order. For several users, one number per (user, item) pair.
        roles: [events].
    """
    # NumPy compares with a plain int several times as fast as with an enum member.
    is_positive, is_dislike = roles <= int(EventRole.LIKE), roles == int(EventRole.DISLIKE)
    negative_items = np.sort(items[~is_positive & (roles != int(EventRole.PASSIVE))])
    if not len(negative_items):
        return is_positive, is_dislike

    # The events on those items, grouped by item, newest first.
    nearest = negative_items.take(negative_items.searchsorted(items), mode="clip")
    (events,) = (nearest == items).nonzero()
    events = events[items[events].argsort(kind="stable")][::-1]
    event_items, event_roles = items[events], roles[events]
    groups = np.zeros(len(events), np.int64)
    (event_items[1:] != event_items[:-1]).cumsum(out=groups[1:])

    for target, canceller in (
        (EventRole.CART, EventRole.UNDO),
        (EventRole.PURCHASE, EventRole.REFUND),
    ):
        if (is_canceller := event_roles == int(canceller)).any():
            is_cancelled = _find_cancelled_events(groups, event_roles == int(target), is_canceller)
            is_positive[events[is_cancelled]] = False
    if is_dislike.any():
        overrides_dislike = is_positive[events] & (event_roles >= int(EventRole.PURCHASE))
        is_overridden = np.maximum.accumulate(np.where(overrides_dislike, groups, -1)) == groups
        is_dislike[events[is_overridden]] = False
        is_disliked_group = np.zeros(len(events), bool)
        is_disliked_group[groups[is_dislike[events]]] = True
        is_positive[events[is_disliked_group[groups]]] = False
    return is_positive, is_dislike


def _find_cancelled_events(groups: NDArray[np.int64], is_target: Mask, is_canceller: Mask) -> Mask:
    """Match cancelling events to their targets within each group, as brackets are matched.

    Going back in time, the depth rises at a cancelling event and falls at a target. A target that
    takes the depth to a new minimum is unmatched. Each group starts below all earlier depths.
    """
    steps = is_canceller.astype(np.int64) - is_target
    depths = steps.cumsum() - groups * (len(groups) + 1)
    is_cancelled: Mask = is_target & (depths >= np.minimum.accumulate(depths - steps))
    return is_cancelled
