"""The page that `explain` writes, used in headless Chromium. `nox -s browser` runs these tests.

Screenshots go to the folder that UOPC_SCREENSHOTS names, if any.
"""

import os
import re
import shutil
import time
from pathlib import Path

import pytest

from uopc import nn
from uopc.examples import gpt
from uopc.tensor import Tensor, explain

webdriver = pytest.importorskip("selenium.webdriver")

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--window-size=1440,1000"),
)
ARROW_DOWN = webdriver.Keys.ARROW_DOWN


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, path):
        self.driver.get(path.as_uri())
        deadline = time.monotonic() + 120
        while not self.all("#detail h2"):
            assert time.monotonic() < deadline and not self.driver.get_log("browser")
            time.sleep(0.05)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def one(self, selector):
        return self.driver.find_element("css selector", selector)

    def tab(self, name):
        next(tab for tab in self.all("[role=tab]") if tab.text.endswith(name)).click()

    def screenshot(self, name):
        if folder := os.environ.get("UOPC_SCREENSHOTS"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            self.driver.save_screenshot(f"{folder}/{name}.png")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and chromedriver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    for flag in (*FLAGS, *as_root, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as started:
        yield started


@pytest.fixture
def page(driver):
    yield Page(driver)
    assert driver.get_log("browser") == []  # No script failed, and the policy refused nothing.


def network(x, w):
    hidden = (x @ w).relu()
    return (hidden @ w.T).softmax()


def test_every_part_of_a_small_page_responds(page, tmp_path):
    x, w = Tensor.randn(256, 256), Tensor.randn(256, 512)
    page.open(explain(network, x, w, path=tmp_path / "page.html"))
    rows = page.all(".row")
    assert len(rows) == len(page.all("#roofline circle")) == len(page.all("#list path")) + 1 > 1
    rows[0].click()
    detail = page.one("#detail").text
    assert "hidden = (x @ w).relu()" in detail and "stored because it is " in detail
    assert "reduce 256" in page.one("pre").text
    assert len(page.all("#arena .chosen")) == len(page.all("#list path.out")) == 1
    page.screenshot("small")
    page.tab("source")
    assert "void r_256_512" in page.one("pre").text
    page.tab("assembly")
    assert re.search(r"^r_256_512_\w+:$", page.one("pre").text, re.MULTILINE)
    page.screenshot("small-assembly")
    page.tab("passes")
    page.screenshot("small-passes")
    next(link for link in page.all("#detail .link") if link.text == "accumulate").click()
    went, came = ("\n".join(x.text for x in page.all(kind)) for kind in (".went", ".came"))
    assert "= reduce " in went and "= alloc " in came and "= buffer " not in went + came
    page.screenshot("small-changes")
    page.tab("Whole IR")
    page.tab("rangeify")
    assert "= range " in page.one("pre").text and not page.all(".came")
    page.tab("Changes")
    page.tab("runners-up")
    used = page.one(".used").text
    assert "cycles" in page.one("#detail table").text
    page.screenshot("small-runners-up")
    page.tab("overview")
    assert used == page.one("#schedule").text
    page.one("#detail .link").click()
    assert page.one("h2").text.startswith("#1 ")
    page.all("#arena rect.mark")[0].click()
    assert page.one("h2").text.startswith("#0 ")
    page.one("#list").send_keys(ARROW_DOWN)
    assert page.one("h2").text.startswith("#1 ")
    page.one("#filter").send_keys("RELU")
    assert len(page.all(".row")) == 1
    page.one("#filter").send_keys("!")
    assert page.one("#list").text == "No kernel matches."


def test_a_plan_that_only_copies_is_drawn_too(page, tmp_path):
    page.open(explain(lambda x: x.T, Tensor([[1, 2], [3, 4]]), path=tmp_path / "page.html"))
    assert len(page.all(".row")) == 1 and not page.all("#roofline circle")
    assert "NaN" not in page.one("main").get_attribute("innerHTML")


def test_a_users_text_stays_text(page, tmp_path):
    markup = "</script></title><img src=x onerror='document.title=1'>$script &amp; 日本語"
    source = tmp_path / "<b>model.py"
    source.write_text(f"def double(x):\n    return x * 2  # {markup}\n", encoding="utf-8")
    names = {}
    exec(compile(source.read_text(encoding="utf-8"), str(source), "exec"), names)
    names["double"].__name__ = markup
    page.open(explain(names["double"], Tensor([1.0]), path=tmp_path / "page.html"))
    assert page.one("h1").text == markup and page.driver.title == f"{markup}: uopc"
    assert markup in page.one("#detail").text and "<b>model.py:2" in page.one("#detail").text
    assert not page.all("img, b") and len(page.all("script")) == 2


def test_the_training_step_of_a_24_layer_gpt_is_usable(page, tmp_path):
    model = gpt.GPT(vocab=65, dim=128, heads=4, layers=24, context=64)
    optimizer = nn.AdamW(nn.parameters(model))
    step = gpt.training_step(model, optimizer, Tensor.randint(0, 65, (10_000,)), batch=4)
    path = explain(step, path=tmp_path / "page.html")
    assert path.stat().st_size < 2 << 20
    page.open(path)
    launches = len(page.all(".row"))
    assert launches > 24 * 20 and str(launches) in page.one("#summary").text.replace(",", "")
    box, top = page.one(".row.chosen").rect, page.one("#list").rect
    assert top["y"] <= box["y"] and box["y"] + box["height"] <= top["y"] + top["height"]
    page.screenshot("gpt-graph")
    page.tab("Slowest")
    assert 10 < len(page.all(".row")) < launches / 8
    page.all(".row")[0].click()
    page.tab("source")
    page.screenshot("gpt-slowest")
    for name in [tab.text for tab in page.all("#detail [role=tab]")]:
        page.tab(name)
        assert page.all("#detail pre, #detail code, #detail table")
    page.tab("Graph")
    page.one("#filter").send_keys("gradient of scaled_dot_product_attention")
    assert 24 <= len(page.all(".row")) < launches / 2
    page.all(".row")[0].click()
    page.driver.execute_cdp_cmd(
        "Emulation.setEmulatedMedia",
        {"features": [{"name": "prefers-color-scheme", "value": "dark"}]},
    )
    page.tab("overview")
    page.screenshot("gpt-filtered")
    menu = page.all("#plans option")
    menu[0].click()  # The plan that initialized the parameters.
    assert len(menu) > 1 and str(launches) not in page.one("#summary").text.split(",")[0]
