"""Create the stack's bucket and run unless they exist, and remember the run for commands that name none."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import boto3

from farflung.ledger.ledger import Ledger
from farflung.schema.errors import FarflungError, NotFoundError
from farflung.schema.parsing import parse_assignments
from farflung.schema.settings import parse_settings
from farflung.transport.urls import open_store
from farflung_services.cli.storage import how_it_ended

FIRST_RUN = "s3://farflung/demo"


def prepare(memory: Path) -> Ledger:
    url = os.environ.get("FARFLUNG_STORE") or (memory.read_text(encoding="utf-8") if memory.exists() else FIRST_RUN)
    store, s3 = open_store(url), boto3.client("s3")
    with suppress(s3.exceptions.BucketAlreadyOwnedByYou):
        s3.create_bucket(Bucket=urlsplit(url).netloc)
    try:
        ledger = Ledger(store)
    except NotFoundError:
        ledger = Ledger.create(store, parse_settings(parse_assignments(shlex.split(os.environ["RUN_SETTINGS"]))))
    (draft := memory.with_suffix(".draft")).write_text(url, encoding="utf-8")
    draft.replace(memory)
    return ledger


try:
    run = prepare(Path(os.environ["FARFLUNG_STORE_FILE"]))
except FarflungError as error:
    sys.exit(f"error: {error}")
if ended := how_it_ended(run):
    ended = ended.replace("`farflung", "`docker compose exec admin farflung")
    print(f"{ended} and `docker compose up`. To start another: `FARFLUNG_RUN=NAME docker compose up`")
else:
    print(f"the run in {run.store.url} is ready")
print(f"Dashboard: {os.environ['DASHBOARD']}")
