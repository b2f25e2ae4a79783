"""`farflung doctor` against real servers, sound and broken."""

import json
import secrets

import pytest
from typer.testing import CliRunner

from deploy.roles import guarded_redis, store_user
from farflung.ledger.ledger import Ledger
from farflung.schema.settings import Settings
from farflung.transport.urls import open_store
from farflung_services.cli.main import app
from farflung_services.preflight.findings import tls
from farflung_services.preflight.redis_checks import judge_server
from support.servers import HOST, RedisServer, free_port
from support.tls import Authority, TlsMinio, TlsRedis
from support.tools import installed


def invoke(store, redis, *flags):
    arguments = ["doctor", "--store", str(store), "--redis", redis, "--max-mb", "1", *flags]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def examine(store, redis, *flags):
    done = invoke(store, redis, "--json", *flags)
    result = json.loads(done.stdout)
    assert all(check["remedy"] for check in result["checks"] if check["verdict"] != "ok")
    assert done.exit_code == (not result["ok"]) == any(check["verdict"] == "failed" for check in result["checks"])
    assert "hunter2" not in done.output
    return {check["check"]: check for check in result["checks"]}


def failed(checks):
    return {name: check["remedy"] for name, check in checks.items() if check["verdict"] == "failed"}


@pytest.mark.parametrize("role", ["learner", "service"])
def test_a_sound_site_passes_and_is_left_as_it_was(s3_url, own_redis_server, role):
    store = open_store(s3_url)
    run = Ledger.create(store, Settings()).manifest.run
    before = store.entries("")
    checks = examine(s3_url, own_redis_server.url, "--role", role)
    assert not failed(checks) and len(checks) == 14
    assert checks["run"]["detail"] == run
    assert min(checks["bandwidth"]["figures"][way] for way in ("up_mbps", "down_mbps")) > 0
    assert store.entries("") == before
    assert own_redis_server.client().keys() == []


def test_a_directory_without_a_run_in_words(tmp_path, redis_url):
    done = invoke(tmp_path / "run", redis_url)
    assert done.exit_code == 0
    assert "remedy: create it with `farflung init`" in done.stdout
    assert done.stdout.endswith("ready for a learner.\n")


def test_both_faults_are_reported_when_nothing_answers(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{free_port()}")
    remedies = failed(examine(s3_url, f"redis://:hunter2@{HOST}:{free_port()}"))
    assert "AWS_ENDPOINT_URL" in remedies["store reach"] and "FARFLUNG_REDIS" in remedies["Redis reach"]


def test_a_missing_bucket_and_a_wrong_password(s3_url, redis_url):
    remedies = failed(examine("s3://no-such-bucket/run", redis_url.replace("//", "//nobody:hunter2@")))
    assert "create it" in remedies["store reach"] and "password" in remedies["Redis reach"]


@pytest.mark.parametrize("fault", ["ignore condition", 501])
def test_a_store_without_create_only_writes(s3_relay, s3_url, redis_url, fault):
    s3_relay.inject(fault, "PUT", when=lambda request: "if-none-match" in request.headers)
    remedies = failed(examine(s3_url, redis_url))
    assert list(remedies) == ["create-only writes"] and "gs://" in remedies["create-only writes"]
    Ledger.create(open_store(s3_url), Settings(single_synchronizer=True))
    assert examine(s3_url, redis_url)["create-only writes"]["verdict"] == "warning"


def test_a_path_that_damages_objects(s3_relay, s3_url, redis_url):
    s3_relay.inject("corrupt", "GET", "saves/doctor-")
    assert "proxy" in failed(examine(s3_url, redis_url))["bandwidth"]


@pytest.mark.parametrize(("role", "other"), [("learner", "service"), ("service", "learner")])
def test_each_role_passes_as_itself_and_fails_as_the_other(minio_server, s3_url, tmp_path, monkeypatch, role, other):
    Ledger.create(open_store(s3_url), Settings())
    for name, value in store_user(minio_server, s3_url, role).items():
        monkeypatch.setenv(name, value)
    with guarded_redis(tmp_path) as urls:
        checks = examine(s3_url, urls[role], "--role", role)
        assert {check["verdict"] for name, check in checks.items() if "latency" not in name} == {"ok"}
        remedies = failed(examine(s3_url, urls[role], "--role", other))
    assert f"policies/{other}.json" in remedies["store permissions"]
    assert ("Redis permissions" in remedies) == (other == "service")


def test_a_learner_with_too_much_power_is_warned(s3_url, redis_url):
    checks = examine(s3_url, redis_url)
    assert checks["store permissions"]["verdict"] == checks["Redis permissions"]["verdict"] == "warning"


@pytest.mark.server
def test_a_redis_that_evicts_or_is_a_replica(tmp_path):
    options = ("--maxmemory-policy", "allkeys-lru", "--maxmemory", "100mb", "--replicaof", HOST, str(free_port()))
    with installed(lambda: RedisServer(*options)) as server:
        checks = examine(tmp_path, server.url)
    assert checks["Redis eviction"]["verdict"] == "warning" and "noeviction" in checks["Redis eviction"]["remedy"]
    assert "primary" in failed(checks)["Redis role"]


@pytest.mark.parametrize(("policy", "limit"), [("volatile-lru", "100mb"), ("allkeys-lru", "0")])
def test_an_eviction_policy_that_cannot_touch_a_run_passes(tmp_path, own_redis_server, policy, limit):
    own_redis_server.client().config_set("maxmemory-policy", policy, "maxmemory", limit)
    finding = examine(tmp_path, own_redis_server.url)["Redis eviction"]
    assert finding["verdict"] == "ok" and policy in finding["detail"]


def test_a_versioned_bucket_is_a_warning_until_old_versions_expire(minio_server, s3_url, redis_url, monkeypatch):
    owner, bucket = minio_server.client(), f"versioned-{secrets.token_hex(4)}"
    owner.create_bucket(Bucket=bucket)
    owner.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    url = f"s3://{bucket}/runs/first"
    users = {role: store_user(minio_server, url, role) for role in ("learner", "service")}

    def versioning(user="service", role="service"):
        for name, value in users[user].items():
            monkeypatch.setenv(name, value)
        return examine(url, redis_url, "--role", role)["store versioning"]

    def expire(prefix):
        expiry = {"NoncurrentVersionExpiration": {"NoncurrentDays": 1}}
        rule = {"ID": "old", "Status": "Enabled", "Filter": {"Prefix": prefix}} | expiry
        owner.put_bucket_lifecycle_configuration(Bucket=bucket, LifecycleConfiguration={"Rules": [rule]})

    found = versioning()
    assert found["verdict"] == "warning" and "NoncurrentVersionExpiration" in found["remedy"]
    found = versioning("learner", "learner")
    assert found["verdict"] == "ok" and "not checked" in found["detail"]
    found = versioning("learner", "service")
    assert found["verdict"] == "warning" and "s3:GetBucketVersioning" in found["remedy"]
    expire("runs/second/")
    assert versioning()["verdict"] == "warning"
    expire("runs/")
    assert versioning()["verdict"] == "ok"


def test_a_store_that_has_no_versioning(s3_relay, s3_url, redis_url):
    s3_relay.inject(501, "GET", "?versioning")
    assert examine(s3_url, redis_url, "--role", "service")["store versioning"]["verdict"] == "ok"
    assert s3_relay.count("GET", "?versioning") == 1


@pytest.mark.parametrize(
    ("info", "verdicts"),
    [
        ({"redis_version": "6.2.14", "maxmemory_policy": "noeviction"}, ["failed", "ok"]),
        ({"redis_version": "10.0.0", "maxmemory_policy": "volatile-lru"}, ["ok", "ok"]),
        ({"redis_version": "7.1.0", "maxmemory_policy": "allkeys-lfu"}, ["ok", "warning"]),
        ({"valkey_version": "8.1.0", "maxmemory_policy": "noeviction", "cluster_enabled": 1}, ["ok", "ok", "failed"]),
        ({}, ["warning", "warning"]),
    ],
)
def test_other_servers_by_what_they_say(info, verdicts):
    assert [finding.verdict for finding in judge_server(info)] == verdicts


@pytest.mark.server
def test_tls_before_and_after_the_authority_is_given(tmp_path, monkeypatch):
    authority = Authority(tmp_path)
    with installed(lambda: TlsMinio(authority)) as minio, installed(lambda: TlsRedis(authority)) as redis:
        for name, value in minio.env.items():
            monkeypatch.setenv(name, value)
        remedies = failed(examine(minio.new_store_url(), redis.url.partition("?")[0]))
        assert "AWS_CA_BUNDLE" in remedies["store reach"] and "ssl_ca_certs" in remedies["Redis reach"]
        monkeypatch.setenv("AWS_CA_BUNDLE", str(authority.file))
        checks = examine(minio.new_store_url(), redis.url)
    assert not failed(checks)
    assert all(checks[name]["detail"].startswith("encrypted") for name in ("store TLS", "Redis TLS"))


def test_plain_text_is_a_warning_unless_it_stays_on_this_machine():
    verdicts = [tls("TLS", False, host, "remedy").verdict for host in ("::1", "localhost", "192.0.2.1", "redis")]
    assert verdicts == ["ok", "ok", "warning", "warning"]
