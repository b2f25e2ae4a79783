"""What the dashboard's tests share."""

from playwright.sync_api import Page, expect

from farflung.ledger.ledger import Ledger
from support.staged import StagedRun


def open_run(page: Page, api, token: str = "admin-secret") -> None:
    page.goto(f"{api.base_url}/#token={token}")
    expect(page.locator("#learners tbody tr").first).to_be_visible()


def control(run: StagedRun):
    return Ledger.open(run.store).control()
