"""The status page in a real browser."""

import os
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import eventually, failure

LONG = "a-very-long-name-such-as-a-generated-review-app-may-have"
APPS = "".join(f'[apps.{name}]\napp = "shop:app"\n' for name in ("shop", "billing", "Zebra", LONG))
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# The ratio of contrast, as WCAG defines it, and the size of each piece of text that is shown.
TEXTS = """() => {
  const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((value) => value / 255)
    .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4))
    .reduce((sum, value, at) => sum + value * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
  };
  return [...document.querySelectorAll("body *")]
    .filter((element) => element.checkVisibility() && [...element.childNodes].some((n) => n.data?.trim()))
    .map((element) => {
      const style = getComputedStyle(element);
      const ratio = luminance(style.color) / luminance(behind(element));
      const right = element.getBoundingClientRect().right;
      return [element.textContent, Math.max(ratio, 1 / ratio), parseFloat(style.fontSize), right];
    });
}"""

expect.set_options(timeout=40_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens the page. It may raise no error, break no content policy, and ask no other origin."""
    complaints, pages = [], []

    def visit(s, **options):
        pages.append(page := browser.new_page(**options))
        url = str(s.probes.base_url)
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: "net::" in message.text or complaints.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or complaints.append(request.url))
        policy = page.goto(url).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        return page

    yield visit
    for page in pages:
        page.close()
    assert complaints == []


def names(page):
    return page.locator("main > ul > li:not([hidden]) .name").all_text_contents()


def headline(page):
    return page.locator("h1:visible")


def crash(s, name):
    before = s.app(name)["restarts"]
    failure(s.call, name, "crash")
    eventually(lambda: s.app(name)["restarts"] > before)


def test_it_updates_in_place_and_keeps_what_the_reader_is_doing(serve, visit):
    s = serve(APPS)
    page = visit(s)
    page.evaluate("window.isSamePage = true")
    expect(headline(page)).to_have_text("All apps are well")
    assert names(page) == [LONG, "billing", "shop", "Zebra"]

    page.click("#app-shop .name")
    expect(page.locator("#app-shop")).to_contain_text(str(s.app("shop")["pid"]))
    page.locator("#app-billing .name").select_text()
    s.http.post("/shop/broken/1")
    crash(s, "shop")
    expect(headline(page)).to_have_text("1 of 4 apps need attention")
    assert names(page) == ["shop", LONG, "billing", "Zebra"]
    assert page.evaluate("getSelection().toString()") == "billing"
    expect(page.locator("#app-shop ol li")).to_contain_text(re.compile("replaced .* ago: it crashed"))
    expect(page.locator("#app-shop tbody").first).to_contain_text("POST /broken/{id}")
    expect(page.locator("#app-shop figure svg").first).to_be_visible()

    # Text that would change is held still while it is selected, and the page says so.
    (problem := page.locator("#app-shop .problem")).select_text()
    selected = page.evaluate("getSelection().toString()")
    expect(page.locator("#held")).to_be_visible()
    assert page.evaluate("getSelection().toString()") == selected

    page.fill("#filter", "BILL")
    s.restart("shop")
    expect(problem).to_have_text("")
    assert names(page) == ["billing"] and page.input_value("#filter") == "BILL"
    page.fill("#filter", "nothing like it")
    expect(page.locator("#none")).to_be_visible()
    page.fill("#filter", "")
    assert names(page) == [LONG, "billing", "shop", "Zebra"] and page.evaluate("window.isSamePage")
    expect(page.locator("#app-shop ol li").first).to_contain_text("deployed")


def test_it_says_when_it_is_out_of_date_and_recovers(serve, visit):
    s = serve(APPS)
    page, front = visit(s), s.front.pid
    os.kill(front, signal.SIGSTOP)
    try:
        expect(headline(page)).to_contain_text("Out of date since")
        assert page.title().startswith("Out of date")
    finally:
        os.kill(front, signal.SIGCONT)
    expect(headline(page)).to_have_text("All apps are well")

    ports = f'grpc = "127.0.0.1:0"\nhttp = "127.0.0.1:0"\nmetrics = "{s.listeners["metrics"]}"\n'
    s.stop()
    expect(headline(page)).to_contain_text("Out of date since")
    serve('[apps.fresh]\napp = "shop:app"', ports=ports)
    expect(headline(page)).to_have_text("All apps are well")
    assert names(page) == ["fresh"]


def test_it_reads_well_at_any_width_in_both_themes(serve, visit):
    s = serve(APPS)
    s.cli("stop", "billing")
    for _ in range(5):
        s.http.post(f"/{LONG}/broken/1")
    crash(s, "shop")
    for theme in ("light", "dark"):
        for width in (320, 390, 800, 1000, 1300):
            page = visit(
                s, color_scheme=theme, viewport={"width": width, "height": 2500}, is_mobile=width < 500
            )
            for name in ("shop", LONG):
                page.click(f"#app-{name} .name")
                expect(page.locator(f"#app-{name} table").first).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == width
            texts = page.evaluate(TEXTS)
            assert len(texts) > 50
            for text, contrast, size, right in texts:
                assert contrast >= 4.5 and size >= 12 and right <= width, (theme, width, text)
            page.close()


def test_with_2000_apps_the_sick_one_leads_and_the_heading_stays(serve, visit):
    s = serve(
        "".join(
            f'[apps.app{n:04}]\napp = "shop:app"\nidle_timeout = 600\nrequired = false\n' for n in range(2000)
        )
    )
    page = visit(s)
    s.cli("stop", "app1500")
    expect(headline(page)).to_have_text("1 of 2,000 apps need attention")
    assert names(page)[:2] == ["app1500", "app0000"]
    page.locator("#app-app1999").scroll_into_view_if_needed()
    expect(headline(page)).to_be_in_viewport()
    expect(page.locator(".heads")).to_be_in_viewport()
    page.fill("#filter", "app123")
    assert len(names(page)) == 10


def test_it_can_be_read_without_its_script(serve, visit):
    page = visit(s := serve(APPS), java_script_enabled=False)
    page.click("#app-shop .name")
    page.click("#app-shop a")
    expect(page.locator("#app-shop")).to_contain_text(str(s.app("shop")["pid"]))
