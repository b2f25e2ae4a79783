"""`farflung plan`."""

from dataclasses import asdict, fields
from json import dumps
from typing import Annotated, Any

import typer
from typer import Option

from farflung.schema.errors import UsageError
from farflung.schema.settings import Settings, parse_settings
from farflung_services.cli.options import ConfigOption, JsonOption, SetOption, given_settings, whole_option
from farflung_services.cli.output import duration, say, size
from farflung_services.preflight.job import Job
from farflung_services.preflight.plan import Plan, codec_offers, make_plan
from farflung_services.preflight.plan_warnings import PlanWarning, plan_warnings


def plan(
    context: typer.Context,
    parameters: Annotated[int, whole_option("Trainable parameters, such as 125M or 7e9.")],
    step_s: Annotated[float, Option(help="Seconds for one optimizer step on the fastest learner.")],
    learners: Annotated[int, whole_option("Learners in the run.")],
    link_mbps: Annotated[float, Option(help="Mbit/s between the bucket and each node of the worst-connected learner.")],
    rtt_ms: Annotated[float, Option(help="That learner's round trip.")] = Job.rtt_ms,
    ranks: Annotated[int, whole_option("Ranks in one learner.")] = Job.ranks,
    nodes: Annotated[int, whole_option("Machines that hold those ranks.")] = Job.nodes,
    site_mbps: Annotated[float | None, Option(help="A limit on a learner's nodes together.")] = None,
    node_memory_gb: Annotated[float | None, Option(help="Host memory that a node has to spare.")] = None,
    notice_s: Annotated[float, Option(help="Seconds from SIGTERM until a learner is killed.")] = Job.notice_s,
    synchronizers: Annotated[int, whole_option("Synchronizers in the run.")] = Job.synchronizers,
    sync_cores: Annotated[int, whole_option("Cores of each.")] = Job.sync_cores,
    sync_link_mbps: Annotated[float, Option(help="Mbit/s between each and the bucket.")] = Job.sync_link_mbps,
    sync_memory_gb: Annotated[float | None, Option(help="Memory of each.")] = None,
    tokens: Annotated[int | None, whole_option("The run's total_tokens, such as 160B.")] = None,
    tokens_per_step: Annotated[int | None, whole_option("Tokens in one learner's step.")] = None,
    restarts_per_day: Annotated[float, Option(help="Of all learners together.")] = Job.restarts_per_day,
    egress_usd_per_gb: Annotated[float, Option(help="The bucket's price for downloads.")] = Job.egress_usd_per_gb,
    upload_usd_per_gb: Annotated[float, Option(help="What learners' own sites charge.")] = Job.upload_usd_per_gb,
    storage_usd_per_gb_month: Annotated[float, Option(help="The bucket's price.")] = Job.storage_usd_per_gb_month,
    learner_usd_per_hour: Annotated[float, Option(help="For one whole learner.")] = Job.learner_usd_per_hour,
    sync_usd_per_hour: Annotated[float, Option(help="For one synchronizer.")] = Job.sync_usd_per_hour,
    config: ConfigOption = None,
    assignments: SetOption = None,
    json: JsonOption = False,
) -> None:
    """Choose the H and P that hide the communication, estimate memory, time and cost, and say what does not fit."""
    job = Job(**{field.name: context.params[field.name] for field in fields(Job)})
    given = given_settings(config, assignments)
    if tokens is not None:
        if tokens_per_step is None:
            raise UsageError("--tokens gives the run's length only with --tokens-per-step; give that too")
        given["total_tokens"] = tokens
    if json:
        print(dumps(plan_report(job, given)))
    else:
        say("\nfarflung init " + " ".join(f"--set {key}={value}" for key, value in print_plan(job, given).items()))


def _planned(job: Job, given: dict[str, Any]) -> tuple[Settings, Plan, list[PlanWarning]]:
    settings = parse_settings(given)
    found = make_plan(job, settings, fixed_interval=not settings.auto_sync_every)
    return settings, found, plan_warnings(job, settings, found)


def plan_report(job: Job, given: dict[str, Any]) -> dict[str, Any]:
    settings, found, warnings = _planned(job, given)
    offers = [offer._asdict() for offer in codec_offers(job, settings, found)]
    return asdict(found) | {"codecs": offers, "warnings": [warning._asdict() for warning in warnings]}


def print_plan(job: Job, given: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that it has chosen."""
    settings, found, warnings = _planned(job, given)
    for label, value in (*_rounds(found), *_machines(job, found), *_costs(job, found), *_codecs(job, settings, found)):
        say(f"{label:23} {value}")
    for warning in warnings:
        say(f"\n{warning.message}")
    return given | {"sync_every": found.sync_every, "fragments": found.fragments}


def _rounds(found: Plan) -> list[tuple[str, str]]:
    sizes = f"{size(found.contribution_bytes)} up, {size(found.update_bytes)} down"
    least = f"{found.shortest_set_by} needs at least {found.shortest_sync_every}"
    return [
        ("H (sync_every)", f"{found.sync_every} steps; {least}"),
        ("P (fragments)", f"{found.fragments}, each {sizes}"),
        ("interval", f"{found.interval_s:,.1f} s, with the link busy for {found.link_load:.0%} of it"),
        ("round trip", f"{found.round_trip_s:,.1f} s from call to adoption, or {found.overwritten:.0%} of it"),
        ("its seconds", ", ".join(f"{stage} {seconds:,.1f}" for stage, seconds in found.stages_s.items())),
        ("one transfer", f"{found.transfer_mbps:,.0f} Mbit/s, set by {found.transfer_set_by}"),
        ("work that merges", f"{found.useful:.0%}" + ("" if found.useful == 1 else ", since carry is off")),
        ("initial weights", f"{duration(found.first_upload_s)} up, and as long down"),
        ("joining", f"up to {duration(found.join_s)} and {size(found.join_bytes)}, for USD {found.join_usd:,.2f}"),
        ("leaving", f"{duration(found.last_send_s)} for the last send; a save takes {duration(found.save_s)}"),
    ]


def _machines(job: Job, found: Plan) -> list[tuple[str, str]]:
    rows = [("memory of a learner", f"{size(found.learner_memory_bytes)} on the host, beyond the script's own")]
    if job.ranks > 1:
        rows.append(("of a node, and a rank", f"{size(found.node_memory_bytes)} and {size(found.rank_memory_bytes)}"))
    rows.append(
        ("disk of a node", f"{size(found.node_disk_bytes)}, with which a restart downloads only what it missed")
    )
    rows.append(("coding, on a GPU", f"{size(found.coding_device_bytes)}; without that to spare, the CPU does it"))
    if found.isotropic_operations:
        work = f"{found.isotropic_operations:,} operations a parameter and round"
        share = "" if found.isotropic_share is None else f", or {found.isotropic_share:.2%} of training's"
        rows.append(("evening out, on a GPU", f"{size(found.isotropic_device_bytes)}, and {work}{share}"))
    cores = f"{found.synchronizer_cores:.1f} of their {job.synchronizers * job.sync_cores} cores"
    rows.append(("of all synchronizers", f"{size(found.synchronizer_memory_bytes)}, and {cores}"))
    if job.synchronizers > 1:
        rows.append(("of each", f"{size(found.one_synchronizer_memory_bytes)}, with what it may inherit"))
    return [*rows, ("in the bucket", size(found.bucket_bytes))]


def _costs(job: Job, found: Plan) -> list[tuple[str, str]]:
    traffic = (found.bytes_down_per_day, found.bytes_up_per_day, found.bytes_saved_per_day)
    uploads = f"{found.upload_usd_per_day:,.2f} of it for uploads"
    if not job.upload_usd_per_gb:
        uploads = "if uploads are free; see --upload-usd-per-gb"
    rows = [
        ("a day, all learners", "{} down, {} of contributions and {} of saves up".format(*map(size, traffic))),
        ("egress a day", f"USD {found.egress_usd_per_day:,.2f}, {uploads}"),
        (
            "a day without Redis",
            f"{found.slow_path_requests_per_day:,} more requests, for USD {found.slow_path_usd_per_day:,.2f}",
        ),
    ]
    if (run := found.run) is None:
        unknown = "give --tokens and --tokens-per-step for its rounds, duration and cost"
        return [*rows, ("the run", unknown if found.useful else "no work would merge")]
    items = ", ".join(f"{item} {usd:,.0f}" for item, usd in run.usd.items() if usd)
    unpriced = "" if job.learner_usd_per_hour else "; add the machines with --learner-usd-per-hour"
    return [
        *rows,
        ("the run", f"{run.rounds:,} rounds in {duration(run.duration_s)}"),
        ("its cost", f"USD {run.total_usd:,.0f}: {items or 'nothing has a price'}{unpriced}"),
    ]


def _codecs(job: Job, settings: Settings, found: Plan) -> list[tuple[str, str]]:
    rows = []
    for codec, usd, loss_percent in codec_offers(job, settings, found):
        loss = f"{loss_percent:+.1f}% of loss on small models" if loss_percent else "the loss to compare with"
        ours = " (this plan)" * (settings.upload_codec == settings.download_codec == codec)
        rows.append((f"both codecs {codec}", f"USD {usd:,.2f} a day, and {loss}{ours}"))
    return rows
