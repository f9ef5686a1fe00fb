"""Chromium and Firefox under Selenium, with their telemetry, updates and background traffic off.

Neither can look up a name, so they reach only the loopback addresses that a test gives them.
"""

import os
import re
import shutil

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from harness import eventually

_CHROMIUM_FLAGS = [
    "--headless=new",
    "--no-sandbox",  # the integration tests run as root
    "--no-first-run",
    "--no-pings",
    "--disable-background-networking",
    "--disable-breakpad",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]
_FIREFOX_OFF = """
    app.normandy.enabled app.shield.optoutstudies.enabled app.update.auto browser.discovery.enabled
    browser.newtabpage.enabled browser.region.update.enabled browser.safebrowsing.downloads.enabled
    browser.safebrowsing.malware.enabled browser.safebrowsing.phishing.enabled browser.search.update
    datareporting.healthreport.uploadEnabled datareporting.policy.dataSubmissionEnabled
    datareporting.usage.uploadEnabled dom.push.connection.enabled extensions.getAddons.cache.enabled
    extensions.systemAddon.update.enabled extensions.update.enabled media.gmp-manager.updateEnabled
    network.captive-portal-service.enabled network.connectivity-service.enabled network.prefetch-next
    toolkit.telemetry.enabled toolkit.telemetry.unified
"""
_FIREFOX_PREFERENCES = dict.fromkeys(_FIREFOX_OFF.split(), False) | {
    "app.update.disabledForTesting": True,
    "network.dns.disabled": True,
    "services.settings.server": "data:,",
    "network.trr.mode": 5,
    "network.proxy.type": 0,
}


def start(name, dark=False, javascript=True):
    # Selenium's driver manager is not run for a driver whose path is given. If it is, it stays offline.
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true", SE_AVOID_BROWSER_DOWNLOAD="true")
    return {"chromium": _chromium, "firefox": _firefox}[name](dark, javascript)


def _program(name):
    path = shutil.which(name)
    assert path, f"{name} is missing; run .ci/install-programs"
    return path


def _chromium(dark, javascript):
    options = webdriver.ChromeOptions()
    options.binary_location, options.enable_bidi = _program("chromium"), True
    for flag in (*_CHROMIUM_FLAGS, f"--blink-settings=preferredColorScheme={int(not dark)}"):
        options.add_argument(flag)
    options.add_experimental_option(
        "prefs", {"profile.managed_default_content_settings.javascript": 1 if javascript else 2}
    )
    return webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver")))


def _firefox(dark, javascript):
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = _program("firefox-esr"), True
    options.add_argument("-headless")
    chosen = {
        "layout.css.prefers-color-scheme.content-override": int(not dark),
        "javascript.enabled": javascript,
    }
    for name, value in (_FIREFOX_PREFERENCES | chosen).items():
        options.set_preference(name, value)
    environment = {**os.environ, "MOZ_CRASHREPORTER_DISABLE": "1"}
    return webdriver.Firefox(options, webdriver.FirefoxService(_program("geckodriver"), env=environment))


_WATCH = """
  window.complaints = [];
  addEventListener("error", (event) => complaints.push(event.message));
  addEventListener("unhandledrejection", (event) => complaints.push(String(event.reason)));
  addEventListener("securitypolicyviolation", (event) => complaints.push(event.violatedDirective));
"""


class Page:
    """The status page, as a reader uses it. Elements are named by CSS selectors."""

    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script
        driver.script.add_preload_script(f"() => {{{_WATCH}}}")

    def visit(self, s, query=""):
        self.driver.get(f"{s.probes.base_url}/{query}")

    def leave(self):
        """Returns the page's errors, and what it asked of other origins."""
        found = self.run("""
          const asked = performance.getEntriesByType("resource").map((one) => one.name);
          return [...complaints, ...asked.filter((url) => !url.startsWith(location.origin))];
        """)
        self.driver.get("about:blank")
        return found

    def resize(self, width, height):
        size = {"width": width, "height": height}
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=size)

    def texts(self, selector):
        return self.run(
            "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)", selector
        )

    def expect(self, selector, pattern):
        """Wait until a visible element has matching text."""
        shown = """return [...document.querySelectorAll(arguments[0])]
          .filter((one) => one.checkVisibility()).map((one) => one.textContent)"""
        try:
            eventually(lambda: any(re.search(pattern, text) for text in self.run(shown, selector)))
        except AssertionError:
            raise AssertionError(f"no {pattern!r} in {selector}: {self.run(shown, selector)}") from None

    def settled(self, read):
        """What `read` gives once the browser has drawn a few more frames."""
        for _ in range(4):
            self.driver.execute_async_script("requestAnimationFrame(arguments[0])")
        return read()

    def is_in_view(self, selector):
        return self.run(
            """const box = arguments[0].getBoundingClientRect();
            return arguments[0].contains(document.elementFromPoint(box.x + 5, box.y + box.height / 2))""",
            self._find(selector),
        )

    def click(self, selector):
        self._find(selector).click()

    def point_at(self, selector):
        ActionChains(self.driver).move_to_element(self._find(selector)).perform()

    def fill(self, selector, text):
        self.click(selector)
        self._find(selector).send_keys(Keys.CONTROL, "a")
        self._find(selector).send_keys(text or Keys.BACKSPACE)

    def select(self, selector):
        self.run("getSelection().selectAllChildren(arguments[0])", self._find(selector))

    def selection(self):
        return self.run("return getSelection().toString()")

    def _find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)
