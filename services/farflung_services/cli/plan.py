"""`farflung plan`."""

from dataclasses import asdict
from json import dumps
from typing import Annotated

import typer

from farflung.core.settings import parse_settings
from farflung_services.cli.options import ConfigOption, JsonOption, SetOption, given_settings
from farflung_services.cli.output import duration, say, size
from farflung_services.preflight.plan import Job, Plan, make_plan, parse_count

LONGEST_STUDIED = 500


def plan(
    parameters: Annotated[str, typer.Option(metavar="N", help="Trainable parameters, such as 125M or 7e9.")],
    step_s: Annotated[float, typer.Option(help="Seconds for one optimizer step on the fastest learner.")],
    learners: Annotated[int, typer.Option(help="Learners in the run.")],
    link_mbps: Annotated[float, typer.Option(help="Mbit/s between the bucket and the worst-connected learner.")],
    rtt_ms: Annotated[float, typer.Option(help="That learner's round trip.")] = Job.rtt_ms,
    egress_usd_per_gb: Annotated[float, typer.Option(help="The bucket's price for downloads.")] = Job.egress_usd_per_gb,
    upload_usd_per_gb: Annotated[float, typer.Option(help="What learners' own sites charge.")] = Job.upload_usd_per_gb,
    config: ConfigOption = None,
    assignments: SetOption = None,
    json: JsonOption = False,
) -> None:
    """Choose the H and P that hide the communication, and estimate memory, traffic and cost."""
    job = Job(parse_count(parameters), step_s, learners, link_mbps, rtt_ms, egress_usd_per_gb, upload_usd_per_gb)
    given = given_settings(config, assignments)
    settings = parse_settings(given)
    found = make_plan(job, settings, fixed_interval="sync_every" in given)
    if json:
        print(dumps(asdict(found)))
        return
    for label, value in _rows(found):
        say(f"{label:23} {value}")
    if not found.hidden:
        say(
            f"\nThese settings do not hide the communication, so steps will be overwritten or come late. "
            f"It needs sync_every={found.shortest_sync_every} or more, and the default overlap."
        )
    if found.sync_every > LONGEST_STUDIED:
        say(
            f"\nQuality falls with intervals beyond about {LONGEST_STUDIED} steps. A larger batch for each step, "
            "a faster link or the int2 codecs would shorten this one."
        )
    chosen = given | {"sync_every": found.sync_every, "fragments": found.fragments}
    if settings.warm_up_rounds:  # naming the interval would otherwise turn it off
        chosen["warm_up_rounds"] = settings.warm_up_rounds
    say("\nfarflung init " + " ".join(f"--set {key}={value}" for key, value in chosen.items()))


def _rows(found: Plan) -> list[tuple[str, str]]:
    traffic = (found.bytes_down_per_day, found.bytes_up_per_day, found.bytes_saved_per_day)
    return [
        ("H (sync_every)", f"{found.sync_every} steps; the link needs at least {found.shortest_sync_every}"),
        (
            "P (fragments)",
            f"{found.fragments}, each {size(found.contribution_bytes)} up, {size(found.update_bytes)} down",
        ),
        ("interval", f"{found.interval_s:,.1f} s, with the link busy for {found.link_load:.0%} of it"),
        ("round trip", f"{found.round_trip_s:,.1f} s from call to adoption, or {found.overwritten:.0%} of it"),
        ("joining", f"up to {duration(found.join_s)}"),
        ("memory of a learner", f"{size(found.learner_memory_bytes)} on the host, beyond the script's own"),
        ("of all synchronizers", f"{size(found.synchronizer_memory_bytes)}, and {found.synchronizer_cores:.1f} cores"),
        ("in the bucket", size(found.bucket_bytes)),
        ("a day, all learners", "{} down, {} of contributions and {} of saves up".format(*map(size, traffic))),
        ("egress a day", f"USD {found.egress_usd_per_day:,.2f}"),
    ]
