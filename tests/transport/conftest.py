import secrets
from collections.abc import Iterator

import pytest

from support.stores import Azurite, GcsEmulator, SeaweedServer
from support.tls import Authority
from support.tools import installed


@pytest.fixture(scope="session")
def authority(tmp_path_factory: pytest.TempPathFactory) -> Authority:
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def seaweed_server() -> Iterator[SeaweedServer]:
    with installed(SeaweedServer) as server:
        yield server


@pytest.fixture
def seaweed_url(seaweed_server: SeaweedServer, monkeypatch: pytest.MonkeyPatch) -> str:
    for name, value in seaweed_server.env.items():
        monkeypatch.setenv(name, value)
    return seaweed_server.new_store_url()


@pytest.fixture(scope="module")
def gcs_server() -> Iterator[GcsEmulator]:
    with installed(GcsEmulator) as server:
        yield server


@pytest.fixture
def gcs_url(gcs_server: GcsEmulator, monkeypatch: pytest.MonkeyPatch) -> str:
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_server.endpoint)
    return gcs_server.new_store_url()


@pytest.fixture(scope="module")
def azure_server():
    with installed(Azurite) as server:
        yield server


@pytest.fixture
def azure_url(azure_server, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_server.connection)
    return f"az://{azure_server.container}/{secrets.token_hex(6)}"
