"""Other programs' exports: a table of the column names that differ from the standard ones."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class KnownExport(NamedTuple):
    name: str = ""
    signature: str = ""  # space-separated patterns, each of which some column's name must match
    columns: str = ""  # `role=Name|Other name; ...`. The file's first name is read, or else none
    event_type: str | None = None  # of the rows that have none
    type_codes: Mapping[str, str] = {}
    null_words: Sequence[str] = ()
    inherited: str = "(?!)"  # the columns that only an order's or a product's first row fills
    private: str = "(?!)"  # the columns of an item that must not become attributes
    category_separator: str | None = None

    @property
    def names_by_role(self) -> dict[str, list[str]]:
        entries = (entry.strip().split("=") for entry in self.columns.split(";") if entry)
        return {role: names.split("|") for role, names in entries}


EVENT_EXPORTS = (
    KnownExport(
        "Shopify orders",
        "name email createdat lineitemsku",
        "user=Customer ID|Email; item=Lineitem sku; order_id=Name; price=Lineitem price;"
        "quantity=Lineitem quantity",
        event_type="purchase",
        inherited="customerid|email|createdat|currency|financialstatus|cancelledat",
    ),
    KnownExport(
        "Shopify orders",  # from its API, where `user_id` is a member of staff
        "lineitems financialstatus",
        "user=customer.id|customer_id; visitor=email; order_id=name|id;"
        "discount=line_items.total_discount",
        event_type="purchase",
    ),
    KnownExport(
        "orders with line items",  # as from WooCommerce's API
        "lineitems lineitems(quantity|price|sku|productid)",
        "order_id=order_id|id; status=status|state",
        event_type="purchase",
        null_words=["0"],
    ),
    KnownExport(
        "WooCommerce order lines",
        "orderitemid orderid productid customerid datecreated productqty",
        event_type="purchase",
        null_words=["0"],
    ),
    KnownExport(
        "UCI Online Retail",
        "invoice(no)? stockcode description quantity invoicedate (unit)?price customerid country",
        "order_id=InvoiceNo|Invoice",
        event_type="purchase",
    ),
    KnownExport(
        "GA4",
        "userpseudoid eventname eventtimestamp",
        "user=user_id; item=item_id|items.item_id; value=item_revenue|items.item_revenue;"
        "price=price|items.price; quantity=quantity|items.quantity;"
        "order_id=transaction_id|ecommerce.transaction_id",
    ),
    KnownExport(
        "Gorse feedback",
        "feedbacktype userid itemid",
        "value=",  # a count or a score
        null_words=["0001-01-01T00:00:00Z", "0001-01-01 00:00:00 +0000 UTC"],
    ),
    KnownExport("Amazon reviews", "asin parentasin rating userid", "item=parent_asin"),
    KnownExport("Amazon reviews", "asin reviewerid overall unixreviewtime"),
    KnownExport("Amazon reviews", "productid userid score helpfulnessnumerator", "rating=Score"),
    KnownExport(
        "Amplitude", "amplitudeid deviceid", "user=user_id; visitor=device_id; event_id=$insert_id"
    ),
    KnownExport("Mixpanel", "event propertiesdistinctid propertiestime"),
    KnownExport(
        "OTTO", "session aid ts type", type_codes={"0": "clicks", "1": "carts", "2": "orders"}
    ),
    KnownExport(
        "Segment",  # flattened, or read with column options. segment.py reads whole messages
        "messageid event userid|anonymousid",
        "time=timestamp|originalTimestamp|receivedAt; type=event; event_id=messageId",
    ),
    KnownExport("Segment", "type event userid|anonymousid properties.*", "type=event"),
    KnownExport(
        "Segment warehouse",
        "anonymousid eventtext",
        "type=event_text; item=product_id|item_id|sku|products.product_id|products.productId"
        "|products.item_id|products.itemId|products.sku|products.id",
    ),
)

ITEM_EXPORTS = (
    KnownExport(
        "Shopify products",
        "(url)?handle variantsku|variantprice|option1value",
        "id=Variant SKU|SKU|Handle|URL handle; handle=Handle|URL handle; price=Variant Price|Price;"
        "category=Product Category|Standardized Product Type; fallback=Type|Custom Product Type;"
        "visibility=Published on online store; stock=Variant Inventory Qty|Inventory quantity;"
        "tracked=Variant Inventory Tracker|Inventory tracker; image=Image Src|Product image URL;"
        "oversold=Variant Inventory Policy|Continue selling when out of stock;"
        "variant_image=Variant Image|Variant image URL",
        inherited="title|bodyhtml|description|vendor|.*category|.*type|tags|published.*|status"
        "|option.name|imagesrc|productimageurl|.*productmetafields.*",
        private="costperitem",
        category_separator="|",
    ),
    KnownExport(
        "Shopify products",  # from its API
        "handle variants",
        "fallback=product_type; price=variants.price; stock=variants.inventory_quantity;"
        "tracked=variants.inventory_management; oversold=variants.inventory_policy",
    ),
    KnownExport(
        "WooCommerce products",
        "type published visibilityincatalog(ue)?|regularprice",
        "product_number=ID; sku=SKU; parent=Parent; price=Regular price; sale_price=Sale price;"
        "visibility=Visibility in catalog|Visibility in catalogue",
        inherited="categories|tags|brands|images",
        private="download.*|purchasenote|.*cost.*",
        category_separator=",",
    ),
    KnownExport(
        "WooCommerce products",  # from its API
        "catalogvisibility stockstatus",
        "visibility=catalog_visibility; image=images.src",
        private="download.*|purchasenote|.*cost.*|metadata",
    ),
    KnownExport(
        "Google Merchant Center",
        "id title link imagelink availability price",
        "category=product_type; fallback=google_product_category; expires=expiration_date;"
        "price=price; sale_price=sale_price; sale_period=sale_price_effective_date;"
        "image=image_link",
    ),
)
