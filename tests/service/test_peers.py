"""`NEXTITEM_ALLOW_NO_KEY=subnet`, and what `serve` logs at its start."""

import pytest
from harness import Server

from nextitem.service.server import peers
from nextitem.service.settings import Settings

CONTAINER_ROUTES = """\
Iface	Destination	Gateway 	Flags	RefCnt	Use	Metric	Mask		MTU	Window	IRTT
eth0	00000000	010012AC	0003	0	0	0	00000000	0	0	0
eth0	000012AC	00000000	0001	0	0	0	0000FFFF	0	0	0
eth0	0001A8C0	010012AC	0003	0	0	0	00FFFFFF	0	0	0
"""


@pytest.fixture(autouse=True)
def container_routes(tmp_path, monkeypatch):
    (tmp_path / "route").write_text(CONTAINER_ROUTES)
    monkeypatch.setattr(peers, "ROUTE_TABLE", tmp_path / "route")
    monkeypatch.setattr(peers.platform, "release", lambda: "6.1.0")


@pytest.mark.parametrize(
    ("address", "is_allowed"),
    [
        ("127.0.0.1", True),
        ("::1", True),
        ("172.18.0.1", True),
        ("::ffff:172.18.0.3", True),
        ("172.19.0.1", False),
        ("192.168.1.20", False),
        ("2001:db8::1", False),
    ],
)
def test_the_peer_filter_allows_only_loopback_and_attached_subnets(address, is_allowed):
    assert peers.create_peer_filter(Settings(allow_no_key="subnet"))(address) is is_allowed


def test_there_is_no_peer_filter_with_a_key_or_without_the_setting():
    assert peers.create_peer_filter(Settings(allow_no_key="subnet", api_key="key")) is None
    assert peers.create_peer_filter(Settings(allow_no_key="1")) is None


def test_serve_logs_its_data_directory_and_event_count(tmp_path):
    with Server(tmp_path / "home", allow_no_key="subnet") as server:
        assert f"{tmp_path / 'home'}, which has stored 0 events" in server.log
        server.create_user("lamp", "rug")
        server.stop()
        server.start()
        assert "which has stored 2 events" in server.log
