"""The status page, in Chromium and in Firefox."""

import os
import re
import signal

import browsers
import pytest

from harness import background, eventually, failure, free_address

LONG = "a-very-long-name-such-as-a-generated-review-app-may-have"
APPS = "".join(f'[apps.{name}]\napp = "shop:app"\n' for name in ("shop", "billing", "Zebra", LONG))
TIME = r"\d\d:\d\d:\d\d"
# The ratio of contrast, as WCAG defines it, and the size of each piece of text that is shown.
TEXTS = """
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
"""


def sleepers(count):
    asleep = 'app = "shop:app"\nidle_timeout = 600\nrequired = false\n'
    return "".join(f"[apps.app{number:04}]\n{asleep}" for number in range(count))


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser_name(request):
    return request.param


@pytest.fixture(scope="module")
def browser(browser_name):
    with browsers.start(browser_name) as driver:
        yield browsers.Page(driver)


@pytest.fixture
def page(browser):
    """The page may raise no error, break no content policy, and ask no other origin."""
    browser.resize(1300, 800)
    yield browser
    assert browser.leave() == []


def names(page):
    return page.texts("main > ul > li:not([hidden]) .name")


def crash(s, name):
    before = s.app(name)["restarts"]
    failure(s.call, name, "crash")
    eventually(lambda: s.app(name)["restarts"] > before)


def break_a_route(s, name):
    for _ in range(5):
        s.http.post(f"/{name}/broken/1")


def test_it_updates_in_place_and_keeps_what_the_reader_is_doing(serve, page):
    page.visit(s := serve(APPS))
    policy = s.probes.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    page.run("window.isSamePage = true")
    page.expect("h1", "All apps are well")
    assert names(page) == [LONG, "billing", "shop", "Zebra"]

    page.click("#app-shop .name")
    page.expect("#app-shop", str(s.app("shop")["pid"]))
    page.select("#app-billing .name")
    s.http.post("/shop/broken/1")
    crash(s, "shop")
    page.expect("h1", "1 of 4 apps need attention")
    assert names(page) == ["shop", LONG, "billing", "Zebra"]
    assert page.selection() == "billing"
    page.expect("#app-shop ol li", f"{TIME} UTC.*replacement: it crashed")
    page.expect("#app-shop tbody", r"POST /broken/\{id\}")

    # Text that would change is held still while it is selected, and the page says so.
    page.select("#app-shop .problem")
    selected = page.selection()
    page.expect("#held", "not being updated")
    assert page.selection() == selected

    page.fill("#filter", "BILL")
    s.restart("shop")
    page.expect("h1", "All apps are well")
    assert names(page) == ["billing"] and page.run("return document.getElementById('filter').value") == "BILL"
    page.fill("#filter", "nothing like it")
    page.expect("#none", "No app matches")
    page.fill("#filter", "")
    assert names(page) == [LONG, "billing", "shop", "Zebra"] and page.run("return window.isSamePage")
    page.expect("#app-shop ol li:first-child", "deploy succeeded")


def test_a_reload_keeps_the_filter_and_the_open_rows(serve, page):
    page.visit(s := serve(APPS))
    for _ in range(3):
        crash(s, "shop")
    page.expect("#app-shop .state", "crash loop")
    for words in ("problem", "crash loop"):
        page.fill("#filter", words)
        assert names(page) == ["shop"]
    page.click("#app-shop .name")
    page.expect("#app-shop h2", "History")
    page.driver.refresh()
    assert names(page) == ["shop"] and page.texts("details[open] .name") == ["shop"]
    page.fill("#filter", "ready")
    assert names(page) == [LONG, "billing", "Zebra"]


def test_a_route_has_plots_with_clock_times_and_values(serve, page):
    s = serve(APPS)
    s.http.get("/shop/orders/1?seconds=1.2")
    break_a_route(s, "shop")
    page.visit(s, "?open=shop")
    broken, slow = "#app-shop .route:nth-of-type(1)", "#app-shop .route:nth-of-type(2)"
    page.expect(broken, rf"POST /broken/\{{id\}} failed \(since {TIME} UTC\)")
    page.expect(f"{broken} figcaption", f"Failing: peak 100.0% at {TIME}")
    page.expect(f"{broken} .axis", rf"{TIME}\s*{TIME}\s*{TIME}")
    page.expect(f"{slow} figcaption", rf"Slowest 1%: peak \d\.\d s at {TIME}")
    page.expect(slow, r"1 slow call, mostly in shop\.py:\d+ order")
    page.point_at(f"{broken} figure:nth-child(2) svg")
    page.expect("#readout", f"{TIME} (no calls|100.0%)")


@pytest.mark.parametrize("count", [60, 600])
def test_the_reader_keeps_their_place_as_rows_are_sorted(serve, page, count):
    page.visit(s := serve(sleepers(count)))
    name = f"app{count - 20:04}"

    def place(app):
        return page.run(f"return document.getElementById('app-{app}').getBoundingClientRect().top")

    page.run(f"document.getElementById('app-{name}').scrollIntoView({{block: 'center'}})")
    before = page.settled(lambda: place(name))
    for other in (f"app{count - 1:04}", f"app{count - 21:04}", "app0001"):
        s.cli("stop", other)
    page.expect("h1", f"3 of {count}")
    assert abs(page.settled(lambda: place(name)) - before) < 50  # the row above it has gone

    page.click(f"#app-{name} .name")
    page.expect(f"#app-{name} h2", "History")
    s.cli("stop", name)
    page.expect(f"#app-{name} .state", "stopped")
    assert page.is_in_view(f"#app-{name} .name")
    before = page.settled(lambda: place(name))
    s.cli("start", name)
    page.expect("h1", f"3 of {count}")
    assert page.settled(lambda: place(name)) == pytest.approx(before, abs=2)
    assert page.run("return document.activeElement.closest('li').id") == f"app-{name}"


def test_it_says_when_it_is_out_of_date_or_shutting_down_and_recovers(serve, page):
    ports = f'grpc = "127.0.0.1:0"\nhttp = "127.0.0.1:0"\nmetrics = "{free_address()}"\n'
    page.visit(s := serve(APPS, ports=ports))
    os.kill(front := s.front.pid, signal.SIGSTOP)
    try:
        page.expect("h1", "Out of date since")
        assert page.driver.title.startswith("Out of date")
    finally:
        os.kill(front, signal.SIGCONT)
    page.expect("h1", "All apps are well")

    background(s.http.get, "/shop/orders/1?seconds=600")
    page.click("#app-shop .name")
    page.expect("#app-shop", r"A call to GET /orders/\{id\} has had no answer")
    s.process.terminate()
    page.expect("h1", "The supervisor is shutting down")
    assert set(page.texts(".state")) == {"shutting down"}
    assert not re.search("supervisor start", *page.texts("main"))

    s.stop(drain=0)
    page.expect("h1", "Out of date since")
    serve('[apps.fresh]\napp = "shop:app"', ports=ports)
    page.expect("h1", "All apps are well")
    assert names(page) == ["fresh"]


def test_it_reads_well_at_any_width_in_both_themes(serve, browser_name, page):
    s = serve(APPS + '[apps.nightly]\ncommand = ["false"]\nschedule = "0 3 * * *"\npart_of = "shop"')
    s.cli("stop", "billing")
    s.cli("start", "nightly")
    break_a_route(s, LONG)
    crash(s, "shop")
    with browsers.start(browser_name, dark=True) as driver:
        for themed, paper in ((page, "rgb(255, 255, 255)"), (browsers.Page(driver), "rgb(18, 21, 26)")):
            themed.visit(s, f"?open=shop&open=nightly&open={LONG}")
            themed.expect(f"#app-{LONG} .route figcaption", "Failing")
            assert themed.run("return getComputedStyle(document.body).backgroundColor") == paper
            for width in (320, 390, 800, 1000, 1300):
                themed.resize(width, 4000)
                assert themed.run("return document.documentElement.scrollWidth") <= width
                texts = themed.run(TEXTS)
                assert len(texts) > 50
                for text, contrast, size, right in texts:
                    assert contrast >= 4.5 and size >= 12 and right <= width, (paper, width, text)


def test_with_2000_apps_the_sick_one_leads_and_the_heading_stays(serve, page):
    page.visit(s := serve(sleepers(2000)))
    s.cli("stop", "app1500")
    page.expect("h1", "1 of 2,000 apps need attention")
    assert names(page)[:2] == ["app1500", "app0000"]
    page.run("document.getElementById('app-app1999').scrollIntoView()")
    assert page.is_in_view("h1") and page.is_in_view(".heads")
    page.fill("#filter", "app123")
    assert len(names(page)) == 10


def test_it_can_be_read_without_its_script(serve, browser_name):
    with browsers.start(browser_name, javascript=False) as driver:
        (page := browsers.Page(driver)).visit(s := serve(APPS))
        page.click("#app-shop .name")
        page.click("#app-shop a")
        eventually(lambda: str(s.app("shop")["pid"]) in driver.page_source)
