"""The console's tests drive a real browser against real servers."""

import pytest
from browsing import HOLDOUT_SHARE, put_catalogue
from playwright.sync_api import expect

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def catalogue_server(create_service, models):
    with create_service(models.home, holdout=HOLDOUT_SHARE) as server:
        put_catalogue(server)
        yield server


@pytest.fixture(scope="module")
def browser_context(browser):
    """Its time zone is far from UTC, so that confusing the two fails a test."""
    with browser.new_context(timezone_id="Pacific/Auckland") as context:
        yield context


@pytest.fixture
def open_console(browser_context):
    """Opens a page. It must raise no error, violate no policy and call no other host."""
    violations = []

    def open_page(server, fragment="", width=1280):
        def check_request(request):
            is_local = request.url.removeprefix("blob:").startswith(server.url)
            if not is_local and request.resource_type != "image":
                violations.append(request)

        page = browser_context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("pageerror", lambda error: violations.append(error))
        page.on("console", lambda message: "Policy" in message.text and violations.append(message))
        page.on("request", check_request)
        page.goto(f"{server.url}/{fragment}")
        return page

    yield open_page
    for page in browser_context.pages:
        page.close()
    assert not violations
