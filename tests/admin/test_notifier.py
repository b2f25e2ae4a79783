"""The webhook."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from farflung.ledger.channel import LEARNERS
from farflung.schema.errors import UsageError
from farflung.schema.journal import Ending
from farflung_services.admin.notifier import Notifier, notifying
from support.cluster import in_background


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.texts += [body["text"]] * (self.server.status == 200)
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hook():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        server.texts, server.status, server.url = [], 200, f"http://127.0.0.1:{server.server_port}/a-secret-path"
        in_background(server.serve_forever)
        yield server
        server.shutdown()


def look(*notifiers):
    for notifier in 3 * notifiers:
        notifier.turn()


def test_each_warning_its_clearing_and_the_end_are_sent_once_by_all_replicas_together(run, hook, caplog):
    replicas = [Notifier(run.observer(), hook.url) for _ in range(2)]
    run.join("spare")
    look(*replicas)
    assert hook.texts == []
    hook.status = 500
    run.bus.age(LEARNERS, "spare", 60)
    look(*replicas)
    hook.status = 200
    look(*replicas, Notifier(run.observer(), hook.url))
    assert len(hook.texts) == 1 and "gone silent: spare" in hook.texts[0] and "a-secret-path" not in caplog.text
    run.beat("spare")
    look(*replicas)
    run.finish()
    look(*replicas, Notifier(run.observer(), hook.url))
    assert len(hook.texts) == 3 and "cleared: learner_lost (spare)" in hook.texts[1] and "finished" in hook.texts[2]


def test_a_learners_words_cannot_mention_or_link(run, hook):
    run.lease(endings={"gone": Ending(incarnation=1, time=run.status().time, cause="crashed", what="said <!channel>")})
    look(Notifier(run.observer(), hook.url))
    assert "gone said &lt;!channel&gt;" in hook.texts[0]


def test_what_is_no_webhook_is_refused_without_being_shown(run):
    with (
        pytest.raises(UsageError, match=r"must be an http:// or https:// URL; check"),
        notifying(run.observer(), "file:///a"),
    ):
        pass
