import subprocess
import sys

from farflung.ledger.ledger import Ledger

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"


def test_schemathesis_finds_no_server_error_and_no_undocumented_reply(run, api, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{api.base_url}/openapi.json", f"--checks={CHECKS}"]
    command += [
        f"--header=Authorization: {api.headers['Authorization']}",
        "--max-examples=15",
        "--seed=1",
        "--no-color",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {"set", "checkpoint", "stop"} <= {record.admin_action.action for record in Ledger.open(run.store).audit()}
