"""The report in headless Chromium."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from otel_infer import analysis
from support.devices import host, kernel, run_of, write_device_runs
from support.needs import need
from support.processes import cli
from support.traces import write_runs
from support.verdicts import LONG, collection, ordinary, slow, slow_head, trace_id, write_verdicts

pytestmark = pytest.mark.once

HOSTILE = '</title></script><img src=x onerror="document.title=1">{{ 7*7 }}'
OTHER_CAUSES = [
    *("compile", "input_size", "new_shape", "after_idle", "gil", "cpu_wait", "cpu_throttled"),
    *("page_faults", "outside_jobs", "unknown"),
]
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]


def html_of(trace):
    page = trace.with_suffix(".html")
    page.write_text(analysis.render(analysis.analyze(trace), "html"), encoding="utf-8")
    return page


@pytest.fixture(scope="module")
def browser():
    need(path := shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=[*QUIET, "--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    runs = [
        {
            "/encoder/attention": 900,
            "/encoder/dense": 2000,
            "head": 80 + 500 * (n == 3),
            HOSTILE: 100,
        }
        for n in range(20)
    ]
    cli(
        "report",
        write_runs(folder / "t.json", runs, HOSTILE),
        "--format",
        "html",
        "-o",
        folder / "r.html",
    )
    return folder / "r.html"


@contextmanager
def opened(browser, report):
    page, requests, problems = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.goto(report.as_uri())
    yield page
    assert requests == [report.as_uri()]
    assert problems == []
    page.close()


@pytest.fixture
def page(browser, report):
    with opened(browser, report) as page:
        yield page


@pytest.fixture(scope="module")
def judged_report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    hostile = slow_head()
    hostile.attributes |= {"infer.slow.explanation": HOSTILE, "infer.input.shapes": HOSTILE}
    runs = [slow("first_run", scale=30), *[ordinary()] * 10, collection(), ordinary(LONG, 2)]
    runs += [hostile, ordinary(failed=True), *(slow(cause, scale=2) for cause in OTHER_CAUSES)]
    return html_of(write_verdicts(folder / "t.json", runs))


@pytest.fixture
def judged(browser, judged_report):
    with opened(browser, judged_report) as page:
        yield page


def job_names(page):
    return page.locator(".data").first.locator("tbody tr:visible td:first-child").all_inner_texts()


def picked_rows(page):
    return [row.split("\t")[:-1] for row in page.locator(".picked tbody tr").all_inner_texts()]


def luminance(colour):
    channels = [int(number) / 255 for number in re.findall(r"\d+", colour)[:3]]
    linear = [c / 12.92 if c < 0.04 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_it_shows_the_runs_and_names_stay_text(page):
    assert page.inner_text("h1") == HOSTILE
    assert page.locator("img").count() == 0
    assert page.title().startswith(HOSTILE)
    bars = page.locator(".histogram .filled").all()
    assert [bar.get_attribute("title").split()[0] for bar in bars] == ["19", "1"]
    assert page.locator(".causes li").all_inner_texts()[0].split("\n")[:2] == [
        "head",
        "100% of the gap",
    ]


def test_the_table_sorts_by_value_and_searches_by_keyboard(page):
    assert job_names(page) == ["/encoder/dense", "/encoder/attention", "head", HOSTILE]
    page.get_by_role("button", name="p50").first.focus()
    for _ in range(2):
        page.keyboard.press("Enter")
    assert job_names(page) == ["head", HOSTILE, "/encoder/attention", "/encoder/dense"]
    page.get_by_label("Search").focus()
    page.keyboard.type("ENCODER")
    assert job_names(page) == ["/encoder/attention", "/encoder/dense"]
    assert page.inner_text("output") == "2 of 4"


def test_the_flame_graph_is_one_tab_stop_and_zooms_by_keyboard(page):
    for key in ("Tab", "ArrowDown", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    focused, whole = page.locator(":focus"), page.locator(".flame").bounding_box()["width"]
    assert focused.inner_text() == "attention"
    for key, share in (("Enter", 1), ("Escape", 900 / 3109)):
        page.keyboard.press(key)
        assert focused.bounding_box()["width"] / whole == pytest.approx(share, abs=0.005)
    page.keyboard.press("Tab")
    assert focused.get_attribute("role") == "listbox"


def test_it_opens_with_the_verdicts_and_marks_each_cause_by_a_letter(judged):
    headings = ["Slow runs, by cause", "Runs over time", "Where the time goes"]
    assert judged.locator("h2").all_inner_texts()[:3] == headings
    assert judged.locator(".verdicts .line").first.inner_text() == f"It was gc. {trace_id(11)}"
    marks = judged.get_by_role("option").all()
    letters = {mark.get_attribute("aria-label").split(":")[0]: mark.inner_text() for mark in marks}
    assert len(marks) == 25
    assert len(set(letters.values())) == 13 + 2
    assert f"{letters['gc']} gc (1)" in judged.locator(".legend li").all_inner_texts()
    first, usual, collected = (marks[place].bounding_box() for place in (0, 1, 11))
    assert first["x"] < usual["x"] < collected["x"]
    assert first["y"] < collected["y"] < usual["y"]


def test_picking_a_run_sets_its_jobs_beside_the_baseline(judged):
    assert picked_rows(judged)[0] == ["norm", "30.1 ms", "30.0 ms gc", "100 µs", "0 ns", ""]
    judged.get_by_role("option", name="job: ").last.click()
    assert picked_rows(judged)[0] == ["head", "20.9 ms", "900 µs", "+20.0 ms", "100.0%"]
    assert HOSTILE in judged.inner_text(".picked")
    assert judged.locator("img").count() == 0
    dot = judged.get_by_role("option").nth(5).bounding_box()
    judged.mouse.click(dot["x"] + 3, dot["y"] - 10)
    assert trace_id(5) in judged.inner_text(".picked h3")


def test_the_runs_are_picked_by_keyboard(judged):
    judged.get_by_role("listbox").focus()
    for key, place in (
        ("ArrowRight", 12),
        ("ArrowDown", 13),
        ("ArrowUp", 11),
        ("ArrowLeft", 10),
        ("End", 24),
        ("ArrowRight", 24),
        ("Home", 0),
        ("ArrowUp", 0),
    ):
        judged.keyboard.press(key)
        assert trace_id(place) in judged.inner_text(".picked h3")
        assert trace_id(place) in judged.get_by_role("option", selected=True).get_attribute("title")
    judged.keyboard.press("Tab")
    assert judged.locator(".flame :focus").count() == 1


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_is_readable_in_light_and_dark(judged, scheme):
    judged.emulate_media(color_scheme=scheme)
    colours = judged.eval_on_selector_all(
        "body, .note, .id, td, .bar, .flame button, .lettered, .level",
        "all => all.map(e => getComputedStyle(e)).map(s => [s.color, s.backgroundColor])",
    )
    paper = colours[0][1]
    assert (luminance(paper) > 0.5) == (scheme == "light")
    for text, background in colours:
        low, high = sorted(
            map(luminance, (text, paper if background.startswith("rgba") else background))
        )
        assert (high + 0.05) / (low + 0.05) >= 4.5


def test_the_host_and_the_device_have_a_flame_graph_each(browser, tmp_path):
    kernels = [kernel("gemm", 100, 1000, stream=stream) for stream in (7, 8)]
    run = run_of(1000, host("mm", 0, 100, *kernels), host("add", 100, 200))
    trace = write_device_runs(tmp_path / "t.json", [run] * 3)
    with opened(browser, html_of(trace)) as page:
        frames = [
            flame.locator("button").all_inner_texts() for flame in page.locator(".flame").all()
        ]
        assert frames == [["m", "mm", "add"], ["m", "mm", "gemm"]]
        assert job_names(page) == ["mm"]


def test_a_flame_label_drops_its_parents_path_and_keeps_its_end(browser, tmp_path):
    name = "transformer.h.0.attention.output_projection"
    block = host("transformer.h.0", 0, 200, host(name, 0, 90), host("transformer.h.01", 90, 190))
    trace = write_device_runs(tmp_path / "t.json", [run_of(1000, block)] * 3)
    with opened(browser, html_of(trace)) as page:
        labels = page.locator(".flame bdi")
        assert labels.all_inner_texts()[2:] == ["transformer.h.01", "attention.output_projection"]
        text, box = labels.last.bounding_box(), page.get_by_title(f"{name}: ").bounding_box()
        assert text["x"] < box["x"] < text["x"] + text["width"] <= box["x"] + box["width"]


def test_many_shapes_are_a_chart_of_latency_against_size(browser, tmp_path):
    runs = [ordinary(f"ids[1,{length}]", length) for length in range(1, 65)]
    with opened(browser, html_of(write_verdicts(tmp_path / "t.json", runs))) as page:
        assert page.inner_text(".sizes .caption") == "n in ids[1,n]"
        dots = page.locator(".sizes circle:not(.mean)")
        assert dots.count() == 64
        dot, level = dots.nth(49).bounding_box(), page.locator(".sizes .level").last.bounding_box()
        tick = page.locator(".sizes .tick", has_text="50").bounding_box()
        assert dot["x"] + dot["width"] / 2 == pytest.approx(tick["x"] + tick["width"] / 2, abs=2)
        assert dot["y"] < level["y"] < dots.nth(29).bounding_box()["y"]  # 300, 200 and 180 ms


def test_many_models_open_with_an_overview_that_leads_to_each(browser, tmp_path):
    troubled = ordinary(model=HOSTILE)
    troubled.attributes["infer.findings"] = ["padding"]
    runs = [*(ordinary(scale=2 + n, model=f"m{n}") for n in range(60)), troubled]
    with opened(browser, html_of(write_verdicts(tmp_path / "t.json", runs))) as page:
        assert page.inner_text("h1") == "61 models"
        assert page.inner_text(".finding h3").startswith(f"{HOSTILE}: padding")
        names = page.locator(".overview td:first-child").all_text_contents()
        assert names == [HOSTILE, *(f"m{n}" for n in reversed(range(60)))]
        assert page.locator("article").count() == page.locator(".overview a").count() == 50
        page.fill(".overview input", "m42")
        page.click(".overview tr:not([hidden]) a")
        assert page.text_content(":target h1") == "m42"


def test_a_phone_needs_no_sideways_scrolling(judged):
    judged.set_viewport_size({"width": 360, "height": 700})
    assert judged.evaluate("document.documentElement.scrollWidth") == 360
