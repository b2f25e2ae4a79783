"""`farflung cost`: what a run has moved and stored, at the prices given."""

import math
from contextlib import closing
from dataclasses import asdict
from json import dumps
from typing import TYPE_CHECKING, Annotated

from typer import Option

from farflung.schema.errors import UsageError
from farflung_services.cli.options import JsonOption, StoreOption, UnusedRedis
from farflung_services.cli.output import columns, duration, figure, note, say, size
from farflung_services.cli.storage import open_ledger
from farflung_services.preflight.job import Job

if TYPE_CHECKING:
    from farflung_services.status.cost import Cost


def cost(
    egress_usd_per_gb: Annotated[
        float, Option(help="For learners' and evaluators' downloads.")
    ] = Job.egress_usd_per_gb,
    sync_egress_usd_per_gb: Annotated[float, Option(help="For synchronizers', if they are far from the bucket.")] = 0.0,
    upload_usd_per_gb: Annotated[float, Option(help="What learners' own sites charge.")] = Job.upload_usd_per_gb,
    storage_usd_per_gb_month: Annotated[float, Option(help="The bucket's price.")] = Job.storage_usd_per_gb_month,
    usd_per_million_reads: Annotated[float, Option(help="The bucket's price.")] = 0.4,
    usd_per_million_writes: Annotated[float, Option(help="The bucket's price, also for lists.")] = 5.0,
    store: StoreOption = None,
    redis: UnusedRedis = None,
    json: JsonOption = False,
) -> None:
    """Show what the run has moved and stored, and what that costs. The default prices are like those of AWS S3."""
    from farflung_services.status.cost import Prices, cost_of
    from farflung_services.status.past import Past

    per_gb = (egress_usd_per_gb, sync_egress_usd_per_gb, upload_usd_per_gb, storage_usd_per_gb_month)
    prices = Prices(*per_gb, usd_per_million_reads, usd_per_million_writes)
    for name, price in asdict(prices).items():
        if not math.isfinite(price) or not 0 <= price <= 1e6:
            raise UsageError(f"--{name.replace('_', '-')} cannot be {price:g}; give a price from 0 to 1e6")
    ledger = open_ledger(store)
    with closing(Past(ledger)) as past:
        found = cost_of(ledger, past, prices)
    if json:
        print(dumps(asdict(found) | {"prices": asdict(prices)}))
    else:
        _show(found)
    if found.estimated_commits:
        note(
            f"warning: no journal covers {found.estimated_commits:,} commits, so their traffic is estimated from their "
            "records, without saves, snapshots, joins or polls"
        )


def _show(found: "Cost") -> None:
    rows = [("", "downloaded", "uploaded", "reads", "writes")]
    for role, one in found.traffic.items():
        moved = size(one["bytes_read"]), size(one["bytes_written"])
        rows.append((f"{role}s", *moved, figure(one["reads"]), figure(one["writes"])))
    say(columns(rows, right=range(1, 5)))
    kinds = ", ".join(f"{folder} {size(count)}" for folder, count in found.stored.items())
    items = ", ".join(f"{item} {usd:,.2f}" for item, usd in found.usd.items())
    say(f"\nstored: {size(found.stored_bytes)} in {found.stored_objects:,} objects" + f" ({kinds})" * bool(kinds))
    say(f"cost over {duration(found.duration_s)}, without the machines: USD {found.total_usd:,.2f} ({items})")
    say(f"keeping it: USD {found.storage_usd_per_month:,.2f} a month")
