"""Which synchronizer owns which fragment."""

from collections.abc import Mapping

import xxhash

UNLIMITED = 1 << 30


def share_fragments(fragments: int, capacities: Mapping[str, int]) -> dict[int, str]:
    """Even shares within each capacity, by rendezvous hashing, so that few fragments move when the set changes.

    Every synchronizer works this out alone from the leases that it sees. Two that disagree waste work, and no more.
    """
    quotas = dict.fromkeys(sorted(capacities), 0)
    for _ in range(min(fragments, sum(capacities.values()))):
        quotas[min((name for name in quotas if quotas[name] < capacities[name]), key=quotas.__getitem__)] += 1
    owners: dict[int, str] = {}
    pairs = [(fragment, name) for fragment in range(fragments) for name in quotas]
    for fragment, name in sorted(pairs, key=lambda pair: xxhash.xxh3_64_intdigest(f"{pair[0]}/{pair[1]}".encode())):
        if fragment not in owners and quotas[name]:
            owners[fragment] = name
            quotas[name] -= 1
    return owners


def inheritance(fragments: int, capacities: Mapping[str, int], name: str) -> list[int]:
    """The fragments that would come to `name` if any one other synchronizer failed, as far as it has room for them."""
    owners = share_fragments(fragments, capacities)
    held = {index for index, owner in owners.items() if owner == name}
    heirs = (share_fragments(fragments, {**capacities, failed: 0}).items() for failed in set(owners.values()) - {name})
    inherited = {index for shares in heirs for index, heir in shares if heir == name}
    return sorted(inherited - held)[: capacities.get(name, 0) - len(held)]
