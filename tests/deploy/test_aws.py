"""The OpenTofu module, against the AWS provider's schema. Nothing reaches AWS."""

import shutil
from pathlib import Path

from support.servers import TOOLS, MissingServerError
from support.tools import ROOT, installed, output, tool


def provider_folder() -> Path:
    for prefix in (TOOLS.parent, Path(tool("tofu")).parents[1]):
        for program in (prefix / "plugins").glob("**/terraform-provider-aws*"):
            return program.parent
    raise MissingServerError("terraform-provider-aws is not installed; install micromamba and run `make tools`")


def test_the_module_is_formatted():
    assert output(tool("tofu"), "fmt", "-check", "-diff", "-recursive", ROOT / "infra/aws") == ""


def test_the_module_plans_what_its_own_tests_expect(tmp_path):
    settings = tmp_path / "tofurc"
    override = f'"hashicorp/aws" = "{installed(provider_folder)}"'
    settings.write_text(f"provider_installation {{\n  dev_overrides {{\n    {override}\n  }}\n}}\n")
    local = shutil.ignore_patterns(".terraform*", "*.tfstate*", "*.tfvars")
    module = shutil.copytree(ROOT / "infra/aws", tmp_path / "aws", ignore=local)
    environment = {"TF_CLI_CONFIG_FILE": str(settings), "CHECKPOINT_DISABLE": "1"}
    assert "3 passed, 0 failed" in output(tool("tofu"), "test", "-no-color", cwd=module, env=environment)
