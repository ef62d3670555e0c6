"""Each recipe of docs/migrating.md runs in a shell as it is written."""

import gzip
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from import_commands import START, fetch_catalogue, fetch_events

from nextitem.service.settings import Settings

PAGE = (Path(__file__).parents[3] / "docs/migrating.md").read_text()
SCRIPTS = {
    section.partition("\n")[0]: "".join(re.findall(r"(?s)```sh\n(.*?)```", section))
    for section in PAGE.split("\n## ")[1:]
}
ORDER = {"event": "Order Completed", "properties": {"products": [{"product_id": "a"}]}}
# For each recipe: its files, the events' items and types, and the available items.
RECIPES = {
    "Gorse": (
        {
            "feedback.jsonl": '{"FeedbackType": "star", "UserId": "ann", "ItemId": "a"}',
            "items.jsonl": '{"ItemId": "a", "IsHidden": false, "Categories": ["x"]}',
        },
        [("a", "star")],
        ["a"],
    ),
    "Amazon Personalize": (
        {
            "interactions/0.csv": f"USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE\nann,a,{START},Watch\n",
            "items/0.csv": "ITEM_ID,GENRES\na,x\n",
        },
        [("a", "Watch")],
        ["a"],
    ),
    "Segment": (
        {
            "segment-logs/s/1/1.gz": json.dumps({"type": "track", "userId": "ann", **ORDER}),
            "products.csv": "product_id,category\na,x\n",
        },
        [("a", "Order Completed")],
        ["a"],
    ),
    "Shopify": (
        {
            "orders_export.csv": "Name,Email,Created at,Lineitem sku\n#1,ann,2025-03-01,a\n",
            "products_export.csv": "Handle,Title,Product Category,Variant SKU\ntee,Tee,x,a\n",
        },
        [("a", "purchase")],
        ["a"],
    ),
    "Magento": (
        {
            "sales_order.csv": "entity_id,increment_id,state,customer_email,created_at,"
            "order_currency_code\n1,001,complete,ann,2026-03-01,EUR\n2,002,closed,ann,2026-03-02,EUR",
            "sales_order_item.csv": "item_id,order_id,parent_item_id,created_at,sku,qty_ordered,"
            "row_total\n1,1,NULL,2026-03-01,a,1,9\n2,1,1,2026-03-01,c,1,0\n3,2,,2026-03-02,b,1,5",
            "catalog_product.csv": "sku,store_view_code,categories,name,product_online,visibility,"
            'price,special_price,is_in_stock\na,,"Default Category/x,Default Category/x/y",Pan,1,'
            "Catalog,9,8,1\na,de,,Pfanne,,,,,\nb,,,Mug,2,Catalog,5,,1\nc,,,Cap,1,Catalog,5,,0\n",
        },
        [("a", "purchase"), ("b", "refund")],
        ["a"],
    ),
    "PrestaShop": (
        {
            "products.csv": "Product ID;Active (0/1);Name *;Categories (x,y,z...);"
            "Price tax excluded;Quantity\na;1;Pan;x,y;9;2\nb;0;Mug;x;5;2\nc;1;Cap;x;5;0\n"
        },
        [],
        ["a"],
    ),
    "Snowplow": (
        {
            "events.csv": "etl_tstamp,derived_tstamp,event,user_id,domain_userid,ti_orderid,ti_sku,"
            "ti_price,ti_quantity\n2026-03-02,2026-03-01,page_view,,d,,,,\n"
            "2026-03-02,2026-03-01,transaction_item,ann,d,o1,a,9,2\n"
        },
        [("a", "purchase")],
        [],
    ),
    "Algolia": (
        {
            "insights.csv": "userToken,timestamp,objectID,eventType,eventName\nann,1,a,click,Hit\n"
            "ann,2,a,conversion,Product Added To Cart\nann,3,a,conversion,Paid\n"
        },
        [("a", "view"), ("a", "cart"), ("a", "purchase")],
        [],
    ),
    "PostgreSQL": ({}, [("a", "purchase")], []),
}


@pytest.fixture
def postgres_environment():
    """Starts a server on loopback, with the recipe's tables. It refuses to run as root."""
    programs = [shutil.which("pg_ctl"), *Path("/usr/lib/postgresql").glob("*/bin/pg_ctl")]
    if not (pg_ctl := next(filter(None, programs), None)) or not shutil.which("psql"):
        pytest.skip("PostgreSQL is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    user = "nobody" if os.getuid() == 0 else None
    with tempfile.TemporaryDirectory() as directory:
        shutil.chown(directory, user or os.getuid())

        def run_pg_ctl(*arguments):
            command = [pg_ctl, "--silent", "--pgdata", f"{directory}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=directory)

        run_pg_ctl("init", "--options", "--username shop --auth trust --no-sync")
        options = f"-p {port} -h 127.0.0.1 -k {directory}"
        run_pg_ctl("start", "--log", f"{directory}/log", "--options", options)
        try:
            variables = {"PGHOST": "127.0.0.1", "PGPORT": str(port), "PGUSER": "shop"}
            variables["PGDATABASE"] = "postgres"
            tables = """CREATE TABLE orders AS SELECT 1 id, 'ann' customer_id, now() created_at;
                CREATE TABLE order_lines AS SELECT 1 order_id, 'a' sku, 2 quantity, 4 unit_price"""
            subprocess.run(["psql", "--command", tables], check=True, env=os.environ | variables)
            yield variables
        finally:
            run_pg_ctl("stop", "--mode", "immediate")


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_recipe_stores_the_expected_events_and_items(shared_home, tmp_path, request, name):
    files, expected_events, expected_items = RECIPES[name]
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(
            gzip.compress(text.encode()) if "gz" in path else text.encode()
        )
    settings = Settings(home=shared_home, key_prefix=f"recipe{list(SCRIPTS).index(name)}")
    environment = {"NEXTITEM_HOME": str(shared_home), "NEXTITEM_KEY_PREFIX": settings.key_prefix}
    if name == "PostgreSQL":
        environment |= request.getfixturevalue("postgres_environment")
    script = f'nextitem() {{ "{sys.executable}" -m nextitem "$@"; }}\n{SCRIPTS[name]}'
    subprocess.run(["sh", "-ec", script], check=True, cwd=tmp_path, env=os.environ | environment)

    events = fetch_events(settings)
    assert [(event.item_id, event.type) for event in events] == expected_events
    assert {event.user_id for event in events} <= {"ann"}
    items = [item for item in fetch_catalogue(settings).values() if item.available]
    assert [item.item_id for item in items] == expected_items
    assert all("x" in item.categories for item in items)
