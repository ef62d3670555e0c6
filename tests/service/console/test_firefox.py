"""A smoke test in Firefox.

Playwright drives only its own patched build, so this uses Firefox's Marionette protocol:
WebDriver commands as length-prefixed JSON.
"""

import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from itertools import count

import pytest
from browsing import create_user
from harness import wait_until

ENTER_KEY = "\ue007"


class MarionetteClient:
    def __init__(self, stream):
        self._stream = stream
        self._message_ids = count()
        self._read_message()  # the greeting
        self.send_command("NewSession", timeouts={"implicit": 30_000})

    def send_command(self, name, **parameters):
        message = json.dumps([0, next(self._message_ids), f"WebDriver:{name}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._read_message()
        assert not error, error
        return result.get("value")

    def find_element(self, xpath):
        """Wait for an element that matches `xpath`, and return its id."""
        [element_id] = self.send_command("FindElement", using="xpath", value=xpath).values()
        return element_id

    def click_element(self, xpath):
        self.send_command("ElementClick", id=self.find_element(xpath))

    def type_text(self, xpath, text):
        self.send_command("ElementSendKeys", id=self.find_element(xpath), text=text)

    def _read_message(self):
        digits = b""
        while (byte := self._stream.read(1)).isdigit():
            digits += byte
        return json.loads(self._stream.read(int(digits)))


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "Firefox is not installed."
        )
    profile = tmp_path_factory.mktemp("firefox")
    with ExitStack() as stack:
        # Requests to other hosts go to this proxy, which never listens. Loopback bypasses it.
        proxy = stack.enter_context(socket.socket())
        proxy.bind(("127.0.0.1", 0))
        preferences = {"marionette.port": 0, "network.dns.disabled": True, "network.proxy.type": 1}
        preferences |= {"network.proxy.failover_direct": False, "network.proxy.allow_bypass": False}
        for scheme in ("http", "ssl"):
            names = f"network.proxy.{scheme}", f"network.proxy.{scheme}_port"
            preferences.update(zip(names, proxy.getsockname(), strict=True))
        (profile / "user.js").write_text(
            "".join(
                f'user_pref("{name}", {json.dumps(value)});\n'
                for name, value in preferences.items()
            )
        )
        command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
        process = stack.enter_context(subprocess.Popen(command))
        stack.callback(process.terminate)

        def read_port():
            with suppress(FileNotFoundError):
                return (profile / "MarionetteActivePort").read_text()

        address = "127.0.0.1", int(wait_until(read_port, 120))
        connection = stack.enter_context(socket.create_connection(address, timeout=120))
        yield MarionetteClient(stack.enter_context(connection.makefile("rwb")))


def test_firefox_edits_and_saves_a_shelf(catalogue_server, firefox):
    user_id = create_user(catalogue_server, "firefox", "i10", "i11")
    firefox.send_command("Navigate", url=f"{catalogue_server.url}/#shelves?user={user_id}")
    firefox.type_text("//input[@aria-label='Name of a new shelf']", "firefox" + ENTER_KEY)
    firefox.click_element("//button[@aria-label='Pin Thing 13']")
    firefox.type_text("//form[@aria-label='Add filter']/input", "45" + ENTER_KEY)
    firefox.find_element("//li[@class='chip'][contains(., 'price is under 45')]")
    firefox.click_element("//button[.='Save']")
    firefox.find_element("//*[@id='save-status'][normalize-space()='saved']")
    shelf = catalogue_server.get("/shelves/firefox")
    assert (shelf["filter"], shelf["pins"][0]["item_id"]) == (["price<45"], "i13")


def test_firefox_renders_every_view(catalogue_server, firefox):
    catalogue_server.get(f"/recommend/{create_user(catalogue_server, 'firefox', 'i10', 'i11')}")
    for fragment, xpath in (
        ("explore?clicked=i10", "//*[@id='list']//bdi[.='Thing 11']"),
        ("catalogue", "//*[@id='catalogue']//img"),
        ("activity", "//*[@aria-label='Latest events']//td"),
        ("reports", "//*[@id='totals']//figure"),
        ("experiments", "//*[@aria-label='Arms of holdout']//td"),
        ("traffic", "//*[@id='clicks']//td"),
        ("models", "//*[@id='scores']//td"),
    ):
        firefox.send_command("Navigate", url=f"{catalogue_server.url}/#{fragment}")
        firefox.find_element(xpath)
