"""The studio's page, in the Chromium that is on PATH."""

import base64
import dataclasses
import shlex
import shutil

import clips
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from studio_support import PATIENCE, pixels_of, png, running_studio
from support import scenery, small_model

import relume
from relume.cli import app
from relume.models import store
from relume.models.base import ALL_CONTROLS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("studio page")]
expect.set_options(timeout=1000 * PATIENCE)
IMAGE = scenery(160, 96)
HEIGHT, WIDTH = IMAGE.shape[:2]

# What the canvas shows in the middle of the stage, once it has been drawn.
_SHOWN = """async ([width, height]) => {
  await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
  const canvas = document.getElementById("canvas");
  const part = Object.assign(document.createElement("canvas"), { width, height });
  const corner = [(canvas.width - width) / 2, (canvas.height - height) / 2].map(Math.round);
  const pixels = canvas.getContext("2d").getImageData(...corner, width, height);
  part.getContext("2d").putImageData(pixels, 0, 0);
  return part.toDataURL().split(",")[1];
}"""
_GIVE = """([kind, name, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name));
  const event = kind === "drop" ? new DragEvent(kind, { dataTransfer: data, bubbles: true })
    : new ClipboardEvent(kind, { clipboardData: data, bubbles: true });
  document.body.dispatchEvent(event);
}"""


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    model = tmp_path_factory.mktemp("model") / "full.safetensors"
    store.save(dataclasses.replace(small_model(), name="full", controls=ALL_CONTROLS), model)
    flags = "--model", "default", "--model", model, "--upload-limit", "1", "--threads", "1"
    with running_studio(tmp_path_factory.mktemp("studio"), *flags) as studio:
        yield studio


@pytest.fixture(scope="module")
def tab(studio):
    """With the example looked at, as on a first start."""
    assert shutil.which("chromium"), "Install Chromium: sudo apt install chromium"
    with sync_playwright() as playwright:
        options = {"executable_path": shutil.which("chromium"), "args": ["--disable-gpu"]}
        browser = playwright.chromium.launch(**options)
        tab = browser.new_page(viewport={"width": 1100, "height": 640}, reduced_motion="reduce")
        tab.set_default_timeout(1000 * PATIENCE)
        tab.goto(studio.address)
        ready(tab)
        expect(tab.locator("#name")).to_have_text("courtyard.png")
        yield tab
        browser.close()


@pytest.fixture
def page(tab, studio):
    """With nothing open but shot.png, whose result is shown pixel for pixel."""
    for kind in ("exports", "items"):
        listed = tab.request.get(f"{studio.address}api/{kind.replace('items', 'studio')}").json()
        for entry in listed if kind == "exports" else listed["items"]:
            tab.request.delete(f"{studio.address}api/{kind}/{entry['id']}")
    tab.evaluate("localStorage.clear()")
    tab.reload()
    expect(tab.locator("#empty")).to_be_visible()
    errors = []

    def note(error):
        errors.append(error)

    tab.on("pageerror", note)
    pick(tab, "shot.png", png(IMAGE))
    ready(tab, "shot.png")
    tab.keyboard.type("z2")
    yield tab
    tab.remove_listener("pageerror", note)
    assert not errors


def pick(page, name, data):
    page.set_input_files("#picker", {"name": name, "mimeType": "", "buffer": data})


def ready(page, name=None):
    if name:
        expect(page.locator("#name")).to_have_text(name)
    page.wait_for_selector("[data-preview=ready]")


def shown(page, width=WIDTH, height=HEIGHT):
    return pixels_of(base64.b64decode(page.evaluate(_SHOWN, [width, height])))[..., :3].astype(int)


def rendered(mask=None, **controls):
    return relume.Renderer(threads=1).render(IMAGE, controls=relume.Controls(**controls), mask=mask)


def error(page, want):
    return np.abs(shown(page) - want).max()


def drag(page, start, end):
    """Between two of the picture's pixels, while it is centred at 1:1."""
    box = page.locator("#stage").bounding_box()
    corner = [box["x"] + (box["width"] - WIDTH) / 2, box["y"] + (box["height"] - HEIGHT) / 2]
    page.mouse.move(*np.add(corner, start))
    page.mouse.down()
    page.mouse.move(*np.add(corner, end), steps=2)
    page.mouse.up()


def download(page, selector, folder):
    with page.expect_download() as waiting:
        page.click(selector)
    path = folder / waiting.value.suggested_filename
    waiting.value.save_as(path)
    return path


def test_wipe_hold_edit_and_zoom_show_the_right_pixels(page):
    after = rendered().astype(int)
    assert np.abs(after - IMAGE).max() > 8 and error(page, after) <= 1
    page.keyboard.down("c")
    assert error(page, IMAGE) == 0
    page.keyboard.up("c")
    page.get_by_role("button", name="Edit only").click()
    assert error(page, np.clip(128 + 3 * (after - IMAGE), 0, 255)) <= 3
    page.get_by_role("button", name="Wipe").click()
    drag(page, (80, 10), (40, 10))
    assert error(page, np.hstack([IMAGE[:, :40], after[:, 40:]])) <= 1
    page.get_by_role("slider", name="Wipe").press("End")
    assert error(page, IMAGE) == 0
    page.keyboard.type("++++")
    drag(page, (80, 48), (96, 48))  # at 16 times, by one pixel
    expect(page.locator("#zoom")).to_have_text("1600%")
    assert np.array_equal(shown(page, 32, 32), IMAGE[47:49, 78:80].repeat(16, 0).repeat(16, 1))
    page.keyboard.type("2")
    page.fill("#intensity", "0.5")  # now only what is in view is mixed
    assert np.abs(shown(page, 2, 2) - rendered(intensity=0.5)[47:49, 78:80]).max() <= 1


def test_three_sliders_need_no_network(page):
    asked, controls = [], {}
    page.route("**/edit", lambda route: asked.append(route))
    for name, value in (("intensity", 1.8), ("intensity", 0.6), ("detail", 2), ("colour", 0.3)):
        page.fill(f"#{name}", str(value))
        controls[name] = value
        assert error(page, rendered(**controls)) <= 1
    page.fill("#intensity", "0")
    assert error(page, IMAGE) == 0
    expect(page.locator("#activity")).to_have_text("Up to date")
    page.unroute("**/edit")
    assert not asked


def test_the_others_show_their_work_and_drop_what_is_stale(page):
    page.route("**/edit", lambda route: None, times=1)  # a network that takes for ever
    with page.expect_request("**/edit"):
        page.fill("#tone", "0.9")
    expect(page.locator("#activity")).to_have_text("Rendering…")
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/edit")):
        page.fill("#tone", "0.2")
    ready(page)
    assert error(page, rendered(tone=0.2)) <= 1
    page.click("#more summary")
    page.fill("#passes", "2")
    page.fill("#intensity", "1.5")
    ready(page)
    assert error(page, rendered(tone=0.2, passes=2, intensity=1.5)) <= 1


def test_the_scale_is_automatic_until_it_is_set(page):
    page.click("#more summary")
    number = page.get_by_role("spinbutton", name="Scale as a number")
    expect(number).to_have_value("")
    expect(number).to_have_attribute("placeholder", "Auto")
    with page.expect_response("**/edit"):
        page.fill("#scale", "0.5")
    ready(page)
    assert error(page, rendered(scale=0.5)) <= 1
    with page.expect_request("**/edit") as sent:
        number.fill("")
        number.blur()
    assert sent.value.post_data_json["controls"]["scale"] == "auto"


def test_paint_undo_reload_and_export(page, tmp_path, monkeypatch):
    page.fill("#colour", "1.5")
    page.keyboard.type("b[[[[m")
    for y in (20, 75):
        with page.expect_response("**/edit"):
            drag(page, (20, y), (140, y))
    page.reload()
    ready(page, "shot.png")
    assert (shown(page) == IMAGE)[[20, 75], 20:140].all()
    with page.expect_response("**/edit"):
        page.keyboard.press("Control+z")
    ready(page)
    mask = pixels_of(download(page, "#save-mask", tmp_path))
    assert not mask[20, 20:140].any() and (mask[40:] == 255).all()
    assert error(page, rendered(mask, colour=1.5)) <= 1

    export = pixels_of(download(page, "#export", tmp_path))
    assert np.array_equal(export[20, 20:140], IMAGE[20, 20:140])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shot.png").write_bytes(png(IMAGE))
    (tmp_path / "shot.relume.png").unlink()
    app(shlex.split(page.text_content("#command"))[1:])
    assert np.array_equal(export, pixels_of(tmp_path / "shot.relume.png"))


def test_models_and_presets(page, tmp_path):
    expect(page.locator("#skin")).to_be_hidden()
    page.select_option("#model", label="full")
    page.select_option("#preset", "portrait")
    expect(page.locator("#skin")).to_have_value("0.27")
    expect(page.locator("#command")).to_contain_text("full.safetensors")
    page.get_by_label("Intensity as a number").fill("7")
    preset = download(page, "#save-preset", tmp_path)
    want = dataclasses.replace(relume.load_preset("portrait"), intensity=2)
    assert relume.load_preset(preset) == want
    page.select_option("#preset", "default")
    page.set_input_files("#preset-picker", preset)
    expect(page.locator("#command")).to_contain_text("--intensity 2 --tone 0.5")


def test_a_video_is_scrubbed_and_its_export_cancelled_after_a_reload(page, tmp_path):
    frames = [np.full((64, 96, 3), 40 + 160 * (n == 300), np.uint8) for n in range(900)]
    pick(page, "clip.mp4", clips.write_clip(tmp_path / "clip.mp4", frames).read_bytes())
    ready(page, "clip.mp4")
    page.fill("#scrubber", "299")
    page.keyboard.type(".")
    page.select_option("#preset", "photoreal")
    page.click("#more summary")
    page.fill("#passes", "5")  # so that no machine finishes the export first
    page.click("#export")
    expect(page.locator("#exports")).to_contain_text("left")
    page.reload()
    expect(page.locator("#exports")).to_contain_text("of 900")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#exports")).to_contain_text("Cancelled")
    expect(page.locator("#frame-number")).to_have_text("Frame 301 of 900")
    ready(page)
    page.keyboard.down("c")
    assert shown(page, 2, 2).mean() == pytest.approx(200, abs=3)
    page.keyboard.up("c")


def test_files_are_dropped_and_pasted_and_their_names_stay_text(page):
    name = '<img src=x onerror="document.title=1">.png'
    for kind, given in (("drop", name), ("paste", "pasted.png")):
        page.evaluate(_GIVE, [kind, given, list(png(IMAGE[:16, :16]))])
        ready(page, given)
    page.keyboard.type("k")
    ready(page, name)
    page.click("#export-all")
    expect(page.locator("#exports [data-state=done]")).to_have_count(3)
    expect(page.locator("#exports")).to_contain_text(name.removesuffix(".png"))
    expect(page.locator("img[src=x]")).to_have_count(0)


def test_bad_files_are_explained_and_cost_nothing(page):
    pick(page, "<b>notes.png", b"not a picture")
    expect(page.get_by_role("alert")).to_contain_text("Cannot read <b>notes.png: it is damaged")
    page.keyboard.press("Escape")
    pick(page, "huge.png", bytes(1_000_001))
    expect(page.get_by_role("alert")).to_contain_text("huge.png is larger than the limit of 1 MB")
    expect(page.locator("#items li")).to_have_count(1)
    page.keyboard.press("Escape")
    page.route("**/edit", lambda route: route.abort(), times=1)
    page.fill("#tone", "0.5")
    expect(page.get_by_role("alert")).to_contain_text("The studio is not answering")
    expect(page.locator("#right-tag")).to_have_text("Not rendered")
    page.fill("#tone", "0.4")
    ready(page)
    expect(page.get_by_role("alert")).to_have_count(0)
