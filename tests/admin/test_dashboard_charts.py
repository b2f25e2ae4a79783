"""The charts by keys and by touch, a night's causes and checkpoints, and what an accessibility checker finds."""

import pytest
from playwright.sync_api import expect

from admin.pages import control, open_run
from admin.test_dashboard_history import NIGHT, record_a_night
from farflung.ledger.journal.writer import JournalWriter
from farflung.schema.journal import key_of
from support.servers import MissingServerError
from support.tools import ROOT, installed
from support.waiting import wait_until

WHOLE = "Training loss: from 5 to 0.01"


def loss_plot(run, api, page):
    record_a_night(run)
    open_run(page, api)
    expect(plot := page.get_by_role("img", name="Training loss")).to_have_attribute("aria-label", WHOLE)
    return plot


def test_keys_read_out_and_zoom_and_the_address_keeps_the_zoom(run, api, page):
    plot = loss_plot(run, api, page)
    for key in ("Home", "ArrowRight"):
        plot.press(key)
    expect(plot.locator("xpath=../p")).to_contain_text("tokens 1K, run 4.501, eu-1 7")
    plot.press("+")
    expect(plot).to_have_attribute("aria-label", half := "Training loss: from 5 to 2.505")
    assert f"since={NIGHT:.0f}" in page.url
    page.reload()
    expect(plot).to_have_attribute("aria-label", half)
    page.get_by_role("link", name="Skip to the learners").press("Enter")
    expect(page.locator("#filter")).to_be_focused()
    assert "since=" in page.url
    page.get_by_role("button", name="Last hour").click()
    expect(plot).to_have_attribute("aria-label", "Training loss: from 0.509 to 0.01")
    plot.press("0")
    expect(plot).to_have_attribute("aria-label", WHOLE)


def test_a_finger_reads_out_and_zooms(run, api, page):
    plot = loss_plot(run, api, page)
    area, device = plot.locator(".u-over").bounding_box(), page.context.new_cdp_session(page)

    def touch(kind, *shares):
        points = [{"x": area["x"] + share * area["width"], "y": area["y"] + 40} for share in shares]
        device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    touch("touchStart", 0.18)
    expect(plot.locator("xpath=../p")).to_contain_text("run 4.002")
    for share in (0.3, 0.4, 0.55):
        touch("touchMove", share)
    touch("touchEnd")
    expect(plot).to_have_attribute("aria-label", "Training loss: from 4.002 to 2.505")


def test_ticks_differ_colours_stay_and_a_pause_is_a_gap(run, api, page):
    open_run(page, api)
    found = page.evaluate("""async () => {
        const { labels, points, giveColours } = await import("./assets/plot.js");
        const { count } = await import("./assets/dom.js");
        const colours = (sources) => (giveColours(sources), Object.fromEntries(JSON.parse(localStorage.colours)));
        const curve = { source: "a", time: [10, 20, 90], value: [1, 2, 3] };
        const line = points(curve, "time", [{ kind: "resumed", learner: "a", time: 80 }])[1];
        return [labels([1.001e9, 1.002e9], count), line, colours(["run", "b", "c"]), colours(["c", "a", "b"])];
    }""")
    ticks, line, before, after = found
    assert ticks == ["1.001B", "1.002B"] and line == [1, 2, None, 3]
    assert before.items() <= after.items() and len(set(after.values())) == 3


@pytest.mark.parametrize(("typed", "weight"), [("3,5", 3.5), ("1,500", None), ("1e308", None), ("two", None)])
def test_a_weight_is_taken_as_it_was_meant_or_refused_in_words(run, api, page, typed, weight):
    open_run(page, api)
    (field := page.get_by_label("Weight of eu-1", exact=True)).fill("")
    field.press_sequentially(f"{typed}\n")
    if weight:
        wait_until(lambda: control(run).weights == {"eu-1": weight}, "the weight")
    else:
        expect(page.locator("#reply")).to_contain_text("Refused: a weight must be a finite number, 0 or more")
        assert control(run).weights == {}


def a_crash_and_two_checkpoints(run, api):
    writer = JournalWriter(run.ledger, "evaluator")
    for name, loss in (("better", 1.5), ("worse", 2.5)):
        api.post("/v1/checkpoints", json={"name": name}).raise_for_status()
        writer.score(key_of(control(run).checkpoints[name].versions), {"<i>loss": loss})
        run.commit(0, ["eu-1"])
    writer.event("left", "eu-1 crashed on rank 3", "eu-1", cause="crashed", detail="Traceback\n<b>OutOfMemoryError")
    writer.flush()


def test_the_best_checkpoint_is_marked_and_a_learners_page_has_its_traceback(run, api, page):
    a_crash_and_two_checkpoints(run, api)
    open_run(page, api)
    expect(page.locator("#checkpoints thead")).to_contain_text("<i>loss")
    expect(page.locator("#checkpoints tr", has_text="lowest")).to_contain_text("better")
    page.get_by_role("link", name="eu-1").click()
    expect(page.get_by_text("<b>OutOfMemoryError")).to_be_visible()


@pytest.mark.parametrize(("width", "scheme"), [(1360, "light"), (360, "dark")])
def test_an_accessibility_checker_finds_nothing(run, api, page, width, scheme):
    def find():
        if not (script := ROOT / ".venv/node/node_modules/axe-core/axe.min.js").exists():
            raise MissingServerError("axe-core is not installed; run `make node-tools`")
        return script.read_text()

    def faults():
        page.evaluate(axe)
        violations = page.evaluate("() => axe.run({ rules: { 'target-size': { enabled: true } } })")["violations"]
        assert page.evaluate("() => document.documentElement.scrollWidth") <= width
        return [(one["id"], one["nodes"][0]["html"], one["nodes"][0]["failureSummary"]) for one in violations]

    axe = installed(find)
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    a_crash_and_two_checkpoints(run, api)
    loss_plot(run, api, page)
    expect(page.locator("#checkpoints")).to_contain_text("lowest")
    assert faults() == []
    page.get_by_role("link", name="eu-1").click()
    expect(page.locator("#facts")).to_be_visible()
    assert faults() == []
    page.get_by_role("button", name="Sign out").click()
    assert faults() == []
