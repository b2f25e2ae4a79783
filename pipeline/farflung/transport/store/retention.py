"""Whether a bucket keeps what is deleted. A run deletes payloads every round, and kept ones are billed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Retention:
    """One setting of a bucket under which deleting frees nothing."""

    cause: str
    remedy: str


_VERSIONED = "versioning is on, and no lifecycle rule expires all of the run's noncurrent versions"


def s3_retention(rules: Iterable[Mapping[str, Any]], prefix: str) -> list[Retention]:
    """From the lifecycle rules of a bucket that has versioning on."""
    if any(_s3_rule_frees(rule, prefix) for rule in rules):
        return []
    return [Retention(_VERSIONED, "suspend versioning, or add a NoncurrentVersionExpiration rule of one day")]


def _s3_rule_frees(rule: Mapping[str, Any], prefix: str) -> bool:
    expiry, scope = rule.get("NoncurrentVersionExpiration", {}), rule.get("Filter", {})
    scope = scope.get("And", scope)
    return (
        rule.get("Status") == "Enabled"
        and "NoncurrentDays" in expiry
        and not expiry.get("NewerNoncurrentVersions")  # a payload has one version, which such a rule would keep
        and not any(value for name, value in scope.items() if name != "Prefix")  # tags and sizes
        and prefix.startswith(scope.get("Prefix") or rule.get("Prefix") or "")
    )


def gcs_retention(bucket: Mapping[str, Any], prefix: str) -> list[Retention]:
    """From a bucket as the JSON API describes it."""
    found = []
    rules = (bucket.get("lifecycle") or {}).get("rule", ())
    if (bucket.get("versioning") or {}).get("enabled") and not any(_gcs_rule_frees(rule, prefix) for rule in rules):
        found.append(Retention(_VERSIONED, "turn versioning off, or add a Delete rule with daysSinceNoncurrentTime 1"))
    if seconds := int((bucket.get("softDeletePolicy") or {}).get("retentionDurationSeconds") or 0):
        remedy = "run `gcloud storage buckets update --clear-soft-delete` on the bucket"
        found.append(Retention(f"soft delete keeps objects for {seconds / 86400:g} days", remedy))
    return found


def _gcs_rule_frees(rule: Mapping[str, Any], prefix: str) -> bool:
    condition = rule.get("condition", {})
    return (
        rule.get("action", {}).get("type") == "Delete"
        and (condition.get("isLive") is False or "daysSinceNoncurrentTime" in condition)
        and set(condition) <= {"isLive", "daysSinceNoncurrentTime", "age", "matchesPrefix"}
        and prefix.startswith(tuple(condition.get("matchesPrefix") or [""]))
    )
