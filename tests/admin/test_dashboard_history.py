"""The dashboard on the morning after, and on bad days."""

import re
import threading
from contextlib import closing

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from admin.pages import open_run
from farflung.ledger.journal.writer import JournalWriter
from farflung.schema.errors import AccessError
from farflung_services.admin.access import AccessTokens
from farflung_services.admin.api import create_app
from farflung_services.admin.server import Server
from support.servers import HOST
from support.tls import Authority

NIGHT = 1.7e9


def record_a_night(run):
    writer = JournalWriter(run.ledger, "synchronizer")
    for hour in range(11):
        for source, loss in (("run", 5 - 0.499 * hour), ("eu-1", 7)):
            writer.point("loss", source, loss, 1000 * hour, time=NIGHT + 3600 * hour)
        writer.point("<b>held_out</b>", "evaluator", 6 - hour / 2, 1000 * hour, time=NIGHT + 3600 * hour)
        writer.flush()
    writer.event("lost", "us-2 was <i>lost</i>", "us-2")
    writer.flush()


def test_a_finished_run_shows_its_whole_history_and_zooms(run, api, page):
    record_a_night(run)
    run.finish()
    open_run(page, api)
    plot = page.get_by_role("img", name="Training loss")
    expect(plot).to_have_attribute("aria-label", "Training loss: from 5 to 0.01")
    expect(page.locator("#curves h3").first).to_have_text("<b>held_out</b>")
    expect(page.locator("#events")).to_contain_text("us-2 was <i>lost</i>")
    expect(page.locator("#span")).to_contain_text("Nov")
    lowest = "async () => new (await import('./assets/plot.js')).Plot('loss').range(0.01, 5)[0]"
    assert page.evaluate(lowest) == 0

    area = plot.locator(".u-over").bounding_box()
    page.mouse.move(area["x"] + 0.15 * area["width"], area["y"] + 40)
    page.mouse.down()
    page.mouse.move(area["x"] + 0.55 * area["width"], area["y"] + 40, steps=4)
    page.mouse.up()
    expect(plot).to_have_attribute("aria-label", "Training loss: from 4.002 to 2.505")
    page.get_by_role("button", name="Whole run").click()
    page.get_by_label("Against").select_option("time")
    expect(plot).to_have_attribute("aria-label", "Training loss: from 5 to 0.01")
    page.get_by_label("Show").select_option("audit")
    expect(page.locator("#events")).to_contain_text("by staged")

    page.get_by_role("link", name="eu-1").click()
    expect(page.locator("#facts")).to_contain_text("somewhere")
    expect(plot).to_have_attribute("aria-label", "Training loss: from 7 to 7")
    expect(page.locator("#events")).not_to_contain_text("us-2")


@pytest.mark.parametrize(("fault", "said"), [("hangs", "slow to answer"), ("refuses", "the store refuses")])
def test_a_store_that_fails_is_named_and_the_page_recovers(run, page, fault, said, monkeypatch):
    well = threading.Event()
    with (
        closing(run.observer()) as observer,
        Server(create_app(observer, AccessTokens("admin-secret")), HOST, 0) as server,
    ):
        exists = observer.ledger.store.exists

        def failing(key):
            if not well.wait(120 if fault == "hangs" else 0):
                raise AccessError("the store refuses us")
            return exists(key)

        well.set()
        monkeypatch.setattr(observer.ledger.store, "exists", failing)
        page.goto(f"{server.url}/#token=admin-secret")
        expect(page.locator("#health")).to_have_text("Healthy")
        well.clear()
        expect(page.locator("#reason")).to_have_text(re.compile(said))
        expect(page.locator("#data")).to_have_class("stale")
        well.set()
        expect(page.locator("#health")).to_have_text("Healthy")


def test_it_works_behind_a_tls_proxy_under_a_sub_path(run, api, page, tmp_path):
    async def forward(request):
        path, headers = (
            f"/{request.path_params['rest']}?{request.url.query}",
            {"authorization": ""} | dict(request.headers),
        )
        reply = api.request(request.method, path, headers=headers, content=await request.body())
        kept = {
            name: value for name, value in reply.headers.items() if name not in ("content-length", "content-encoding")
        }
        return Response(reply.content, reply.status_code, kept)

    proxy = Starlette(routes=[Route("/runs/one/{rest:path}", forward, methods=["GET", "POST"])])
    record_a_night(run)
    missed = []
    page.on("response", lambda reply: reply.status >= 400 and missed.append(reply.url))
    with Server(proxy, HOST, 0, Authority(tmp_path).issue(tmp_path)) as server:
        page.goto(f"{server.url}/runs/one/#token=admin-secret")
        expect(page.get_by_role("img", name="Training loss")).to_be_visible()
        page.get_by_role("button", name="Pause eu-1").click()
        expect(page.locator("#reply")).to_contain_text("eu-1 is paused")
        page.get_by_role("link", name="API").click()
        expect(page.get_by_role("heading", name="POST /v1/stop")).to_be_visible()
    assert server.url.startswith("https") and missed == []
