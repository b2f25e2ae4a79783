"""No control of the dashboard does more, or says more, than the person meant."""

from playwright.sync_api import expect

from admin.pages import control, open_run
from support.waiting import wait_until

PHONE = {"width": 375, "height": 700}


def actions(run):
    return [record.admin_action.action for record in run.ledger.audit()]


def test_what_was_typed_and_left_is_never_sent_and_a_refused_value_goes(run, api, page):
    open_run(page, api)
    quorum, weight = page.get_by_label("Quorum", exact=True), page.get_by_label("Weight of eu-1", exact=True)
    quorum.fill("9")
    page.get_by_label("Grace", exact=True).fill("3")
    expect(quorum).to_have_value("2")
    page.get_by_role("button", name="Apply grace").click()
    wait_until(lambda: control(run).settings.grace == 3, "the grace")
    assert control(run).settings.quorum == 2
    weight.fill("-1")
    weight.press("Enter")
    expect(page.locator("#reply")).to_contain_text("Refused")
    expect(weight).to_have_value("1")


def test_a_double_click_pauses_once_and_the_warning_goes_with_its_cause(run, api, page):
    open_run(page, api)
    page.get_by_role("button", name="Pause eu-1").dblclick(delay=150)
    expect(page.locator("#reply")).to_contain_text("Warning: the quorum of 2 is unreachable")
    expect(page.locator("#health")).to_have_text("Not committing")
    page.get_by_role("button", name="Stop the run").click(trial=True, timeout=5000)  # nothing covers it
    assert actions(run) == ["pause", "start"]
    api.post("/v1/learners/eu-1/resume").raise_for_status()
    expect(page.locator("#reply")).not_to_contain_text("Warning")


def test_on_a_phone_a_name_stays_whole_and_beside_its_button(run, api, page):
    names = [f"a-very-long-name-for-a-learner-in-some-faraway-region-{end}" for end in "12"]
    run.join(*names)
    run.commit(0, names)
    page.set_viewport_size(PHONE)
    open_run(page, api)
    button = page.get_by_role("button", name=f"Pause {names[1]}")
    button.scroll_into_view_if_needed()
    page.locator("#learners").evaluate("table => table.parentElement.scrollLeft = 120")
    expect(page.get_by_role("link", name=names[1])).to_be_in_viewport(ratio=0.99)
    cut = "nodes => nodes.filter(n => n.textContent.includes('faraway') && n.scrollWidth > n.clientWidth + 1).length"
    assert page.locator("#learners th, #timeline > div").evaluate_all(cut) == 0
    assert page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")
    page.goto(f"{api.base_url}/docs")
    expect(page.get_by_role("heading", name="PATCH /v1/settings")).to_be_visible()
    assert page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")
    body = api.get("/openapi.json").json()["paths"]["/v1/settings"]["patch"]["requestBody"]
    assert "quorum" in str(body) or "$ref" in str(body)


def test_a_finished_run_offers_no_pause_or_stop_and_a_rollback_says_that_it_reopens_it(run, api, page):
    api.post("/v1/checkpoints", json={"name": "good"}).raise_for_status()
    run.finish()
    open_run(page, api)
    for name in ("Pause eu-1", "Stop the run"):
        expect(page.get_by_role("button", name=name)).to_be_disabled()
    assert api.post("/v1/learners/eu-1/pause").status_code == 409 and not api.post("/v1/stop").json()["changed"]
    asked = []
    page.on("dialog", lambda dialog: asked.append(dialog.message) or dialog.accept())
    page.get_by_role("button", name="Roll back").click()
    expect(page.locator("#reply")).to_contain_text("reopens the finished run")
    assert "this reopens it" in asked[0]


def test_the_picker_follows_the_newest_checkpoint_and_a_bad_name_gets_words(run, api, page):
    def pin(name):
        page.get_by_label("New checkpoint").fill(name)
        page.get_by_role("button", name="Pin", exact=True).click()

    open_run(page, api)
    pin("before decay")
    expect(page.locator("#reply")).to_contain_text("use 1 to 63 letters")
    for name in ("z-first", "a-second"):
        page.reload()
        pin(name)
        expect(page.locator("#rollback select")).to_have_value(name)
    api.post("/v1/checkpoints", json={"name": "third"}).raise_for_status()
    expect(page.locator("#rollback select")).to_have_value("third")
    expect(page.locator("#rollback option").first).to_contain_text("tokens")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Unpin z-first").click()
    expect(page.locator("#checkpoints tbody th")).to_have_text(["third", "a-second"])


def test_a_viewer_has_no_control_and_can_sign_out(api, page):
    open_run(page, api, "viewer-secret")
    expect(page.locator("#role")).to_be_visible()
    changing = "#stop, #learners :is(button, input), .controls :is(button, input, select)"
    assert page.locator(changing).count() > 10
    expect(page.locator(f":is({changing}):enabled")).to_have_count(0)
    page.get_by_role("button", name="Sign out").click()
    page.reload()
    expect(page.get_by_label("Token", exact=True)).to_be_focused()


def test_a_token_that_was_cut_short_leads_to_the_sign_in(api, page):
    page.goto(f"{api.base_url}/#token=admin-sec…")
    expect(page.get_by_role("alert")).to_contain_text("cut short")
    expect(page.get_by_label("Token", exact=True)).to_be_visible()
