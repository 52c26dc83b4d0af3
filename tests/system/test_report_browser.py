"""The interactive map of the report, in headless Chromium."""

import os
import re
import shutil

import anndata
import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from spatialdeconv import api
from spatialdeconv.report import explorer
from support.projects import SAMPLE_DIRECTORY

pytestmark = pytest.mark.slow

TYPE_NAME = "<b>L2/3 $x$ & co"
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
CENTER_PIXEL_SCRIPT = """canvas => new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(() => {
    const copy = new OffscreenCanvas(1, 1).getContext("2d");
    copy.drawImage(canvas, -canvas.width / 2, -canvas.height / 2);
    resolve([...copy.getImageData(0, 0, 1, 1).data]);
})))"""


@pytest.fixture(scope="module")
def browser():
    if (executable := shutil.which("chromium")) is None:
        (pytest.fail if "SPATIALDECONV_REQUIRE_BROWSER" in os.environ else pytest.skip)("`chromium` is not on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    cells = anndata.read_h5ad(SAMPLE_DIRECTORY / "reference.h5ad")
    cells.obs["cell_type"] = cells.obs["cell_type"].cat.rename_categories({"L2/3 neuron": TYPE_NAME})
    cells.write_h5ad(directory / "reference.h5ad")
    settings = {"lambda.value": 30, "residuals.regions": SAMPLE_DIRECTORY / "regions.tsv"}
    api.run(SAMPLE_DIRECTORY / "spots.h5ad", directory / "reference.h5ad", out=directory / "out", settings=settings)
    return directory / "out"


@pytest.fixture
def open_page(browser):
    """Return a function that opens a page. The test fails on any console error or any request for another URL."""
    problems, pages = [], []

    def open_path(path, **options):
        pages.append(page := browser.new_page(viewport={"width": 1200, "height": 1600}, **options))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.startswith(("data:", path.as_uri())) or problems.append(request))
        page.goto(path.as_uri())
        return page

    yield open_path
    for page in pages:
        page.close()
    assert not problems


@pytest.fixture
def page(open_page, output_directory):
    page = open_page(output_directory / "report.html")
    expect(page.locator("#zoom")).to_have_text("1.0×")
    return page


def read_hovered_spot(page, x, y):
    """Return the tooltip's title, and the proportion and bounds in percent of TYPE_NAME."""
    page.hover("#canvas", position={"x": x, "y": y})
    name, *cells = page.locator("#tooltip .selected td").all_inner_texts()
    assert name == TYPE_NAME
    return page.locator("#tooltip h3").inner_text(), list(map(float, re.findall(r"[\d.]+", " ".join(cells))))


@pytest.mark.parametrize(("label", "step"), [("independent", "fit"), ("smoothed", "smooth")])
def test_hover_matches_tables_after_selection_and_zoom(page, output_directory, label, step):
    page.select_option("#layer", label=TYPE_NAME)
    page.get_by_label(label, exact=True).check()
    page.click("#zoom-in")
    expect(page.locator("#zoom")).to_have_text("2.0×")
    expect(page.locator("#key h3")).to_have_text(TYPE_NAME)
    spot, values = read_hovered_spot(page, 150, 30)
    result = api.open_result(output_directory / step)
    tables = (result.table(name).set_index("spot") for name in ("proportions", "lower_bounds", "upper_bounds"))
    assert values == pytest.approx([100 * table.loc[spot, TYPE_NAME] for table in tables], abs=0.9)
    assert values[0] > 20
    expect(page.locator("#tooltip")).to_contain_text("Regions: upper layers")


def test_wheel_zoom_keeps_spot_under_pointer_and_drag_pans(page):
    page.select_option("#layer", label=TYPE_NAME)
    spot, _ = read_hovered_spot(page, 300, 200)
    page.mouse.down()
    page.mouse.up()
    page.mouse.wheel(0, -500)
    expect(page.locator("#zoom")).not_to_have_text("1.0×")
    assert read_hovered_spot(page, 300, 200)[0] == spot
    box = page.locator("#canvas").bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + 200, box["y"] + 120)
    page.mouse.up()
    assert read_hovered_spot(page, 200, 120)[0] == spot


def test_sliders_fade_image_and_spots(page):
    page.locator("#spot-opacity").fill("0")
    for value, expected_alpha in (("100", 255), ("0", 0)):
        page.locator("#image-opacity").fill(value)
        assert page.locator("#canvas").evaluate(CENTER_PIXEL_SCRIPT)[3] == expected_alpha


def test_every_layer_renders(page):
    titles = page.locator("#layer option").all_inner_texts()
    assert {"Dominant type", "Regions", "Mismatch score"} <= set(titles)
    for title in titles:
        page.select_option("#layer", label=title)
        expect(page.locator("#key h3")).to_have_text(title)
    assert page.locator("b").count() == 0


def test_aggregated_map_shows_mean_of_spots(open_page, output_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(explorer, "_MAX_MARKS", 300)
    monkeypatch.setattr(explorer, "_MAX_FULL_PRECISION_ENTRIES", 0)
    directory = shutil.copytree(output_directory, tmp_path / "out")
    page = open_page(api.report(directory, settings={"force": True}))
    page.select_option("#layer", label=TYPE_NAME)
    title, (mean, lower, upper) = read_hovered_spot(page, 200, 70)
    truth = pd.read_table(SAMPLE_DIRECTORY / "truth.tsv", index_col="spot")["L2/3 neuron"]
    assert re.fullmatch(r"Mean of \d+ spots", title)
    assert lower < mean < upper
    assert mean == pytest.approx(100 * np.mean(truth.filter(regex="spot_0[0-3]_0")), abs=12)


def test_report_is_readable_without_javascript(open_page, output_directory):
    page = open_page(output_directory / "report.html", java_script_enabled=False)
    expect(page.get_by_role("heading", name=TYPE_NAME)).to_be_visible()
    expect(page.locator("#types img").first).to_be_visible()
    expect(page.locator("#composition .bar")).to_have_count(4)
    expect(page.locator("#explorer")).to_be_hidden()
