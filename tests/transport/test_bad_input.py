"""A wrong address or credential gives one line with the remedy, and never a secret."""

import socket
import traceback

import pytest

from farflung.schema.errors import AccessError, NotFoundError, UnavailableError, UsageError
from farflung.transport.bus.redis_bus import RedisBus
from farflung.transport.redaction import redact
from farflung.transport.store.interface import QUICK
from farflung.transport.urls import open_store
from support.servers import HOST

SECRET = "hunter2"


def assert_refused(call, kind, remedy):
    with pytest.raises(kind, match=remedy) as caught:
        call()
    assert "\n" not in str(caught.value)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.fixture
def closed_port():
    """Ours, so that nobody else can listen on it."""
    with socket.socket() as held:
        held.bind((HOST, 0))
        yield held.getsockname()[1]


@pytest.mark.parametrize("form", ["redis://user:{secret}@{address}", "redis://{address}?password={secret}"])
def test_an_unreachable_redis(closed_port, form):
    bus = RedisBus(form.format(secret=SECRET, address=f"{HOST}:{closed_port}"), "run")
    assert_refused(lambda: bus.tail("a"), UnavailableError, f"{closed_port}.*FARFLUNG_REDIS")


@pytest.mark.parametrize("login", ["", f":{SECRET}@", f"nobody:{SECRET}@", f"confined:{SECRET}@"])
def test_wrong_redis_credentials(own_redis_server, login):
    with own_redis_server.client() as client:
        client.execute_command("ACL", "SETUSER", "confined", "on", f">{SECRET}", "~elsewhere:*", "+@all")
        client.config_set("requirepass", "right")
    bus = RedisBus(f"redis://{login}{HOST}:{own_redis_server.port}", "run")
    assert_refused(lambda: bus.tail("a"), AccessError, "password in FARFLUNG_REDIS")
    assert_refused(lambda: bus.send("a", b"x"), AccessError, "password in FARFLUNG_REDIS")


@pytest.mark.parametrize(
    "url",
    [
        "host:6379",
        "redis://",
        f"http://:{SECRET}@host",
        f"redis://:{SECRET}@host:port",
        f"redis://user:{SECRET}/x@host",
        f"redis://user:12/{SECRET}@host",
        f"redis://user:12#{SECRET}@host",
        f"redis://host?pasword={SECRET}",
    ],
)
def test_a_malformed_redis_url(url):
    assert_refused(lambda: RedisBus(url, "run"), UsageError, "write redis://")


def test_no_store_given():
    assert_refused(lambda: open_store(None), UsageError, "set FARFLUNG_STORE")


def test_an_argument_wins_over_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("FARFLUNG_STORE", f" file://{tmp_path}/a\r\n")
    assert open_store(None).url == str(tmp_path / "a")
    assert open_store(tmp_path / "b").url == str(tmp_path / "b")


@pytest.mark.parametrize(
    "url", ["s3://", "s3:///a", f"s3://key:{SECRET}@bucket/a", f"s3://b/a?key={SECRET}", "ftp://a"]
)
def test_a_malformed_store_url(url):
    assert_refused(lambda: open_store(url), UsageError, "s3://bucket/prefix")


def test_a_store_url_is_tidied(s3_url):
    assert open_store(s3_url.replace("s3://", "S3://") + "//").url == s3_url


def test_a_store_that_is_a_file(tmp_path):
    (tmp_path / "file").touch()
    store = open_store(tmp_path / "file")
    assert_refused(lambda: store.get("run", 10), AccessError, "writable directory")
    assert_refused(lambda: store.put("run", b""), AccessError, "writable directory")


def test_an_unreachable_store(s3_url, closed_port, monkeypatch):
    monkeypatch.setenv("FARFLUNG_S3_ENDPOINT", f"http://user:{SECRET}@{HOST}:{closed_port}")
    assert_refused(lambda: open_store(s3_url, QUICK).get("run", 10), UnavailableError, f"{closed_port}.*S3_ENDPOINT")


def test_a_missing_bucket(s3_url):
    store = open_store("s3://no-such-bucket/run")
    for call in (lambda: store.get("run", 10), lambda: store.put("run", b"x"), lambda: store.entries("")):
        assert_refused(call, NotFoundError, "'no-such-bucket' does not exist.*create it")


@pytest.mark.parametrize(
    ("variable", "value", "kind", "remedy"),
    [
        ("AWS_SECRET_ACCESS_KEY", SECRET, AccessError, "wrong.*AWS_SECRET_ACCESS_KEY"),
        ("AWS_ACCESS_KEY_ID", SECRET, AccessError, "wrong.*AWS_ACCESS_KEY_ID"),
        ("AWS_SESSION_TOKEN", SECRET, AccessError, "credentials"),
        ("AWS_ACCESS_KEY_ID", f"{SECRET}\r\n", AccessError, "line break.*AWS_ACCESS_KEY_ID"),
        ("AWS_SESSION_TOKEN", f"{SECRET}\r\n", AccessError, "line break.*AWS_SESSION_TOKEN"),
        ("AWS_ACCESS_KEY_ID", "", AccessError, "no credentials.*AWS_ACCESS_KEY_ID"),
        ("AWS_SECRET_ACCESS_KEY", "", AccessError, "AWS_SECRET_ACCESS_KEY"),
        ("AWS_DEFAULT_REGION", "not a region", UsageError, "AWS_DEFAULT_REGION"),
        ("FARFLUNG_S3_PROFILE", "absent", AccessError, "FARFLUNG_S3_PROFILE"),
        ("FARFLUNG_S3_ENDPOINT", f"{SECRET}@no-scheme", UsageError, "like http://host:9000"),
    ],
)
def test_a_wrong_s3_variable(s3_url, monkeypatch, variable, value, kind, remedy):
    monkeypatch.setenv(variable, value)
    assert_refused(lambda: open_store(s3_url).get("run", 10), kind, remedy)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://host:1/2", "redis://host:1/2"),
        ("rediss://user:p@ss/w#rd@host:1?ssl_ca_certs=a", "rediss://host:1"),
        ("redis://host?password=a@b", "redis://(hidden)"),
        ("user:pass://word@host", "host"),
    ],
)
def test_redaction(url, shown):
    assert redact(url) == shown
