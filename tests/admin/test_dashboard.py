"""The dashboard in real Chromium."""

import pytest
from playwright.sync_api import expect

from admin.pages import control, open_run
from support.waiting import wait_until


def test_it_shows_the_run_and_follows_it(run, api, page):
    open_run(page, api)
    assert "token" not in page.url
    expect(page.locator("#health")).to_have_text("Healthy")
    run.commit(0, ["eu-1"], absent=("us-2",))
    run.commit(0, ["eu-1"], rejected={"us-2": "not finite"}, late=("us-2",))
    run.commit(1, ["eu-1"], absent=("us-2",))
    run.beat("eu-1", loss=1.5)
    run.lease({1: {"phase": "grace", "missing": ("us-2",), "grace_s": 4, "grace_left_s": 3.1}})
    expect(page.get_by_role("img", name="us-2: 2 merged, 1 late, 1 rejected, 1 absent")).to_be_visible()
    expect(page.locator("#rounds")).to_contain_text("3.00 s of 4.00 s left")
    expect(page.locator("#rounds")).to_contain_text("missing: us-2")
    expect(page.get_by_role("row", name="us-2")).to_contain_text("rejected: not finite")


def test_signing_in_and_steering_from_the_keyboard_alone(run, api, page):
    def tab_to(label: str) -> None:
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("() => document.activeElement.getAttribute('aria-label')") == label:
                return
        pytest.fail(f"Tab never reaches {label}")

    page.goto(str(api.base_url))
    expect(page.get_by_label("Token", exact=True)).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("That token is not valid.")
    page.keyboard.type("admin-secret\n")
    expect(page.locator("#health")).to_have_text("Healthy")

    tab_to("Weight of eu-1")
    page.keyboard.type("0.5")
    run.join("a-newcomer", state="left")
    expect(page.get_by_role("row", name="a-newcomer")).to_be_visible()  # a refresh keeps the focus and the typing
    page.keyboard.press("Enter")
    wait_until(lambda: control(run).weights == {"eu-1": 0.5}, "the weight")

    page.keyboard.press("Shift+Tab")
    expect(page.get_by_role("button", name="Pause eu-1")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#reply")).to_contain_text("Warning: the quorum of 2 is unreachable")
    expect(page.locator("#health")).to_have_text("Not committing")
    expect(page.get_by_role("button", name="Resume eu-1")).to_be_focused()
    page.keyboard.press("Space")
    expect(page.locator("#health")).to_have_text("Healthy")

    api.put("/v1/learners/eu-1/weight", json={"weight": 3}).raise_for_status()
    expect(page.get_by_label("Weight of eu-1", exact=True)).to_have_value("3")


def test_the_controls_of_the_run(run, api, page):
    open_run(page, api)
    page.get_by_label("Quorum", exact=True).fill("zero")
    page.get_by_role("button", name="Apply quorum").click()
    expect(page.locator("#reply")).to_contain_text("Refused: quorum = 'zero' is impossible")
    page.get_by_label("Quorum", exact=True).fill("1")
    page.get_by_role("button", name="Apply quorum").click()
    expect(page.locator("#reply")).to_have_text("quorum is 1")
    page.get_by_label("New checkpoint").fill("good")
    page.get_by_role("button", name="Pin", exact=True).click()
    expect(page.locator("#rollback select")).to_have_value("good")
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.get_by_role("button", name="Stop the run").click()
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Roll back").click()
    expect(page.locator("#reply")).to_contain_text("returns to checkpoint good")
    page.get_by_role("button", name="Stop the run").press("Enter")  # a click this soon would be half of a double one
    expect(page.locator("#reply")).to_contain_text("the run ends")
    assert [record.admin_action.action for record in run.ledger.audit()] == [
        "stop",
        "rollback",
        "checkpoint",
        "set",
        "start",
    ]


def test_markup_from_a_learner_stays_text(run, api, page):
    markup = '<b id="injected">"x"</b>'
    run.beat("eu-1", region=markup, state="joining", phase=markup)
    run.lease({0: {"reason": markup}}, problem=markup)
    open_run(page, api)
    for place in ("#learners", "#rounds", "#verdict"):
        expect(page.locator(place)).to_contain_text(markup)
    assert page.locator("#injected").count() == 0


def test_old_data_is_marked_while_the_service_does_not_answer(api, page):
    open_run(page, api)
    page.route("**/v1/**", lambda route: route.abort())
    expect(page.locator("#health")).to_have_text("No current data")
    expect(page.locator("#data")).to_have_class("stale")
    page.unroute("**/v1/**")
    expect(page.locator("#health")).to_have_text("Healthy")


def test_it_follows_the_system_theme_until_switched(api, page):
    def is_dark() -> bool:
        return page.evaluate("() => Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]) < 128")

    open_run(page, api)
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="Switch theme").click()
    page.reload()
    expect(page.locator("#health")).to_have_text("Healthy")
    assert not is_dark()


def test_two_hundred_learners_fit_with_the_troubled_one_first(run, api, page):
    names = [f"spot-{number:03d}" for number in range(198)]
    run.join(*names)
    for _ in range(8):
        run.commit(0, ["eu-1", "us-2", *names[:-1]], absent=names[-1:])
    open_run(page, api)
    expect(page.locator("#learners tbody tr")).to_have_count(200)
    expect(page.locator("#timeline > div").first).to_have_text("spot-197")
    assert page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")
    page.keyboard.press("/")
    page.keyboard.type("t-197")
    expect(page.locator("#learners tbody tr:visible")).to_have_count(1)


def test_the_reference_lists_the_routes(api, page):
    page.goto(f"{api.base_url}/docs")
    expect(page.get_by_role("heading", name="PUT /v1/learners/{name}/weight")).to_be_visible()
    expect(page.locator("#Status")).to_contain_text("effective_h")
