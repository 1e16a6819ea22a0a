"""The viewer's page, used in Chromium at a phone's width and at a desktop's."""

import numpy as np
from browser import evaluate, needs_chromium
from lerobot_files import frame, png

import headrace as hr
from headrace.episodes.viewing import listing

pytestmark = needs_chromium

WIDTHS = 360, 1280
MARKUP = "</script><img src=x onerror=document.title=1><!-- $data &lt;"

TOOLS = """
const all = selector => [...document.querySelectorAll(selector)];
const texts = selector => all(selector).map(each => each.textContent);
const wait = milliseconds => new Promise(done => window.setTimeout(done, milliseconds));
const press = (key, shiftKey) =>
  document.body.dispatchEvent(new window.KeyboardEvent("keydown", {key, shiftKey, bubbles: true}));
const overflows = () => document.documentElement.scrollWidth > window.innerWidth;
"""

PLAY = """
// The number that the stripes of the camera's picture spell.
async function filmed() {
  const image = all(".screen img")[0], pen = document.createElement("canvas").getContext("2d");
  if (image.hidden) return texts(".screen p")[0].slice(0, 9);
  while (!image.complete) await wait(1);
  pen.drawImage(image, 0, 0);
  const bits = [0, 1, 2, 3, 4, 5, 6, 7];
  return bits.reduce((n, b) => n + ((pen.getImageData(12 * b + 6, 9, 1, 1).data[0] > 120) << b), 0);
}
const slider = all("#slider")[0], seen = {};
async function note(name) {
  const cursor = Math.round(parseFloat(all(".cursor")[0].style.left) * 40 / 100);
  const steps = [Number(slider.value), cursor, Number(texts(".legend b")[0]), await filmed()];
  seen[name] = [...steps, texts("#task")[0]];
}
await note("opened");
press("ArrowRight"); press("ArrowRight", true); press("ArrowLeft");
await note("keys");
slider.value = 5; slider.dispatchEvent(new window.Event("input"));
await note("slider");
const area = all(".area")[0], box = area.getBoundingClientRect();
area.dispatchEvent(new window.PointerEvent("pointerdown", {clientX: box.left + box.width * 0.75}));
await note("plot");
press("Home"); all("#play")[0].click(); await wait(1050); press(" "); await wait(500);
await note("played");
press(" "); await wait(5000);
await note("ended");
const drawing = () => all("canvas")[0].toDataURL(), before = drawing();
all(".legend button")[1].click();
return {
  seen,
  button: texts("#play")[0],
  redrew: drawing() !== before,
  legend: texts(".legend button"),
  facts: texts("#facts")[0],
  seams: all("#seams i").map(each => each.style.left),
  paths: texts(".value code"),
  images: all("img").length,
  fetched: window.performance.getEntriesByType("resource").length,
  overflows: overflows(),
};
"""

LIST = """
const opened = [texts("#facts")[0]];
for (const place of [0, 2, 199]) {
  all(".row")[place].click();
  opened.push(texts("#message")[0]);
}
const search = all("#search")[0];
search.value = "TASK 17";
search.dispatchEvent(new window.Event("input"));
return {
  opened,
  title: texts("header b")[0],
  notes: texts("#page-notes p").length,
  found: texts(".row:not([hidden]) b").length,
  row: texts(".row")[1],
  thumbnail: all(".row img")[0].naturalWidth,
  overflows: overflows(),
};
"""


def used(page, script):
    return evaluate(page, f"async (document, window) => {{{TOOLS}{script}}}", WIDTHS)


def test_every_control_keeps_cameras_plots_and_task_in_step(tmp_path):
    files = [png(frame(n)) for n in range(41)]
    files[5] = files[5][:200]
    state = np.stack([np.arange(41.0), np.r_[np.zeros(40), -np.inf]], 1)
    episode = hr.Episode(
        {"camera": hr.frames(files), "state": state, (MARKUP,): ["x" * 400] * 41},
        {"fps": 10, "names": {"state": ["step", MARKUP]}},
    )
    parts = episode[:21].replace({"task": "reach"}), episode[21:].replace({"task": MARKUP})
    for result in used(hr.stitch(parts).show(tmp_path / "page.html"), PLAY):
        assert result == {
            "seen": {
                "opened": [0, 0, 0, 0, "reach"],
                "keys": [10, 10, 10, 10, "reach"],
                "slider": [5, 5, 5, "In file 5", "reach"],
                "plot": [30, 30, 30, 30, MARKUP],
                "played": [10, 10, 10, 10, "reach"],
                "ended": [40, 40, 40, 40, MARKUP],
            },
            "button": "Play",
            "redrew": True,
            "legend": ["step40", f"{MARKUP}-Infinity"],
            "facts": "41 steps · 10 fps · 1 seam, in amber",
            "seams": ["51.25%"],
            "paths": [MARKUP, "task"],
            "images": 1,
            "fetched": 0,
            "overflows": False,
        }


def test_the_list_opens_episodes_and_says_why_it_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "PAGE_BYTES", 3_500_000)

    def episode(number):
        if number == 2:
            raise hr.DataError(MARKUP)
        columns = {"camera": frame(number)[None], "task": [f"task {number}"]}
        return hr.Episode(columns if number else {})

    page = tmp_path / "page.html"
    page.write_bytes(listing.listing_of(MARKUP, range(999), hr.range(999).map(episode), []).page)
    for result in used(page, LIST):
        assert result == {
            "opened": [
                "Episode 1 · 1 step · 10 fps assumed, as meta has no fps",
                "Episode 0 has no steps.",
                f"Episode 2 cannot be read. {MARKUP}",
                "This page has no room to play episode 199. Run headrace view with --episodes 199.",
            ],
            "title": MARKUP,
            "notes": 2,
            "found": 11,
            "row": "#1 1 steptask 1",
            "thumbnail": 96,
            "overflows": False,
        }
