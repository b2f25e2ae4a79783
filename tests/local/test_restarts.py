from farflung_services.admin.access import AccessTokens
from farflung_services.local.restarts import STEADY_S, Restarts


class Mortal:
    name, log = "sync", "sync.log"
    ending: str | None = "exited with status 0"

    def start(self) -> None:
        self.ending = None

    def last_words(self) -> str:
        return "no room"


def test_a_child_that_keeps_ending_waits_longer_each_time_until_it_has_been_steady():
    child, restarts, starts, told = Mortal(), Restarts(), [], []
    for second in range(100):
        child.ending = "exited with status 1"
        told += restarts.tend([child], second)
        starts += [second] * (child.ending is None)
    assert starts == [0, 2, 5, 10, 19, 36, 67, 98]
    assert told[-1] == "sync exited with status 1, and is started again in 30 s; no room"
    assert list(restarts.tend([child], 200)) == []
    child.ending = "was killed by signal 9"
    assert list(restarts.tend([child], 200 + STEADY_S)) == [
        "sync was killed by signal 9, and is started again; see sync.log"
    ]
    assert child.ending is None


def test_a_generated_token_is_kept_only_while_nobody_else_can_read_it(tmp_path, monkeypatch):
    def token() -> str:
        return AccessTokens.from_environment("127.0.0.1").kept_in(file).admin

    file = tmp_path / "token"
    first = token()
    assert token() == first
    file.chmod(0o644)
    second = token()
    assert second != first and token() == second
    monkeypatch.setenv("FARFLUNG_ADMIN_TOKEN", "chosen")
    assert (token(), file.read_text()) == ("chosen", second)
