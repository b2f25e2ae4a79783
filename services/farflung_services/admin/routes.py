"""The routes under /v1."""

import logging
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from farflung.ledger.journal.scores import BEST
from farflung.schema.errors import NotFoundError, UsageError
from farflung.schema.settings import LIVE, LIVE_WHEN_DECOUPLED, Settings
from farflung.schema.wire import check_name
from farflung_services.admin.access import AccessTokens, Role
from farflung_services.admin.actions import HEAVIEST, Operator, check_weight, require_learner
from farflung_services.admin.journal import journal_routes
from farflung_services.status.checkpoints import Listed, list_checkpoints
from farflung_services.status.history import RECENT_ROUNDS
from farflung_services.status.learners import describe_learners
from farflung_services.status.models import AuditEntry, LearnerStatus, Quorum, Receipt, Round, Status, Timeline
from farflung_services.status.observer import Observer
from farflung_services.status.past import Past
from farflung_services.status.view import build_status

log = logging.getLogger(__name__)


class Problem(BaseModel):
    detail: str = Field(description="The cause and the remedy.")


class NewWeight(BaseModel):
    model_config = ConfigDict(extra="forbid")
    weight: Annotated[float, BeforeValidator(check_weight)] = Field(
        ge=0, le=HEAVIEST, allow_inf_nan=False, strict=True, examples=[0.5]
    )


def _name_or_best(name: Any) -> Any:
    return name if isinstance(name, str) and name.startswith(BEST) else check_name(name, "checkpoint name")


class Named(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: Annotated[str, BeforeValidator(_name_or_best)] = Field(
        pattern=r"^([A-Za-z0-9][A-Za-z0-9._-]{0,62}|best:[\s\S]*)$",
        description="1 to 63 letters, digits, '.', '_' or '-', starting with a letter or digit. Or best:METRIC.",
        examples=["before-decay"],
    )


class Session(BaseModel):
    role: Role | None = Field(description="A viewer can read, and an admin can also change the run.")


def _live_settings() -> dict[str, Any]:
    """The body of PATCH /settings, for the specification. `Settings.changed` does the checking, in better words."""
    fields = {}
    for key, field in Settings.model_json_schema()["properties"].items():
        if key in LIVE | LIVE_WHEN_DECOUPLED:
            kinds = {word: field[word] for word in field.keys() - {"allowed", "default", "description", "title"}}
            where = "" if key in LIVE else ", and only in decoupled mode"
            fields[key] = {"anyOf": [kinds, {"const": "auto"}]} if key == "sync_every" else kinds
            fields[key]["description"] = f"{field['description']} Allowed: {field['allowed']}{where}."
    return {"requestBody": {"content": {"application/json": {"schema": {"properties": fields}}}}}


def _problems(meanings: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": Problem, "description": meaning} for code, meaning in meanings.items()}


_ANY_REQUEST = {
    401: "No valid token.",
    404: "No such learner, fragment or checkpoint.",
    422: "A value that must be corrected.",
    503: "The store did not answer. A change may or may not have been recorded; repeat it.",
}
_A_CHANGE = {
    400: "The body cannot be read.",
    403: "The viewer token cannot change the run.",
    409: "The run's state does not allow it now.",
    413: "The body is too large.",
}


def reading_routes(observer: Observer, tokens: AccessTokens) -> APIRouter:
    router, ledger = APIRouter(prefix="/v1", tags=["read"], responses=_problems(_ANY_REQUEST)), observer.ledger

    @router.get("/status")
    def status() -> Status:
        """Whether the run is healthy and, if not, why; with every learner and fragment."""
        return build_status(observer.observe())

    @router.get("/quorum")
    def quorum() -> Quorum:
        """Each fragment's open round: who has answered, who is missing, and the grace time left."""
        whole = build_status(observer.observe())
        return Quorum(**{name: getattr(whole, name) for name in Quorum.model_fields})

    @router.get("/learners")
    def learners() -> list[LearnerStatus]:
        """Every learner that is live or was lately, in name order."""
        return describe_learners(observer.observe())

    @router.get("/learners/{name}")
    def learner(name: str) -> LearnerStatus:
        """One learner, however long ago it left."""
        require_learner(ledger, name)
        return next(one for one in describe_learners(observer.observe(), also=name) if one.name == name)

    @router.get("/rounds")
    def rounds(
        limit: Annotated[int, Query(ge=1, le=RECENT_ROUNDS)] = RECENT_ROUNDS,
        fragment: Annotated[int | None, Query(ge=0, description="Only this fragment's.")] = None,
        before: Annotated[int | None, Query(ge=1, description="With `fragment`: versions below this one.")] = None,
    ) -> list[Round]:
        """The last commits, oldest first. Page back through one fragment's with `fragment` and `before`."""
        if fragment is None:
            if before is not None:
                raise UsageError("each fragment has its own versions, so `before` needs `fragment`")
            return observer.observe().recent.rounds(limit)
        if fragment >= len(ledger.require_genesis().hashes):
            raise NotFoundError(f"the run has no fragment {fragment}; /v1/status lists them")
        stop = ledger.head(fragment).version + 1
        versions = range(1, min(stop, before or stop))[-limit:]
        return [Round.of(ledger.require_commit(fragment, version)) for version in versions]

    @router.get("/timeline")
    def timeline() -> Timeline:
        """What became of each learner in each recent round."""
        return observer.observe().recent.timeline()

    @router.get("/audit")
    def audit(
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        before: Annotated[int | None, Query(ge=1, description="Only positions below this one.")] = None,
    ) -> list[AuditEntry]:
        """The admin actions, newest first."""
        records = (record for record in ledger.audit() if before is None or record.control.position < before)
        return [AuditEntry.of(record) for record in islice(records, limit)]

    @router.get("/session")
    async def session(request: Request) -> Session:
        """What the token may do. It answers even while the store does not."""
        return Session(role=tokens.role(request.headers.get("authorization", "")))

    @router.get("/checkpoints")
    def checkpoints() -> list[Listed]:
        """With their time, tokens, training loss and evaluated metrics, oldest first."""
        return list_checkpoints(ledger, past)

    router.include_router(journal_routes(past := Past(ledger)))
    return router


def _logged(receipt: Receipt) -> Receipt:
    if receipt.changed:
        log.info("admin action %d: %s", receipt.position, receipt.message)
    return receipt


def changing_routes(operator: Operator) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["change"], responses=_problems(_ANY_REQUEST | _A_CHANGE))

    @router.post("/learners/{name}/pause")
    def pause(name: str) -> Receipt:
        """The learner blocks in `run.step`, stays live, and counts for no quorum. A finished run refuses."""
        return _logged(operator.pause(name))

    @router.post("/learners/{name}/resume")
    def resume(name: str) -> Receipt:
        """Lifts a pause or a quarantine. The learner catches up before it trains."""
        return _logged(operator.resume(name))

    @router.put("/learners/{name}/weight")
    def weight(name: str, body: NewWeight) -> Receipt:
        """Multiplies the learner's merge weight. At 0 it trains on, unmerged."""
        return _logged(operator.weight(name, body.weight))

    @router.patch("/settings", openapi_extra=_live_settings())
    def settings(body: Annotated[dict[str, Any], Body(min_length=1, examples=[{"grace": 5}])]) -> Receipt:
        """Changes settings, all at once or not at all. One that cannot change in a live run is refused by name."""
        return _logged(operator.set(body))

    @router.post("/stop")
    def stop() -> Receipt:
        """Ends the run after a last merge of the work that is still out."""
        return _logged(operator.stop())

    @router.post("/checkpoints")
    def checkpoint(body: Named) -> Receipt:
        """Pins the current version of all fragments. A name that is already pinned stays as it is."""
        return _logged(operator.checkpoint(body.name))

    @router.delete("/checkpoints/{name}")
    def unpin(name: str) -> Receipt:
        """Forgets a checkpoint, so that clean-up may delete its payloads."""
        return _logged(operator.unpin(name))

    @router.post("/rollback")
    def rollback(body: Named) -> Receipt:
        """Returns the run to a checkpoint. Live learners follow. It reopens a run that has ended."""
        return _logged(operator.rollback(body.name))

    return router
