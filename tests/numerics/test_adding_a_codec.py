"""A new codec is one file and one line, tried on a copy of the package."""

import json
import shutil
import sys
from pathlib import Path

import farflung
from support.tools import output

FILE = """
from farflung.numerics.codecs.floats import Floats

class Halves(Floats):
    def __init__(self):
        super().__init__("float16")
"""
LINE = '    "fp16": CodecChoice("halves", "Halves", (), wire_bits=14.8),\n'
SCRIPT = """
import json, sys
from farflung.schema.settings import Settings, parse_settings
from farflung_services.preflight.job import Job
from farflung_services.preflight.plan import make_plan

settings = parse_settings({"upload_codec": "FP16"})
field = Settings.model_json_schema()["properties"]["upload_codec"]
plan = make_plan(Job(10**8, 1, 2, 100), settings)
found = {"names": field["enum"], "allowed": field["allowed"], "ratio": plan.contribution_bytes / plan.update_bytes}
found["needed torch"] = "torch" in sys.modules

import torch
from farflung.numerics.deltas import apply, encode
from farflung.numerics.values import FragmentValues
from numerics.fragments import shape_of

values = FragmentValues(torch.zeros(128), [])
apply(encode(torch.full((128,), 1 + 2**-10 + 2**-13), settings.upload_codec), shape_of(128), values)
print(json.dumps(found | {"decoded": values.parameters.abs().unique().tolist()}))
"""


def test_one_file_and_one_line_reach_the_settings_the_plan_and_the_payloads(tmp_path):
    copy = shutil.copytree(Path(farflung.__file__).parent, tmp_path / "farflung")
    (copy / "numerics/codecs/halves.py").write_text(FILE)
    choices, opening = copy / "schema/choices.py", "CODEC_CHOICES = {\n"
    choices.write_text(choices.read_text().replace(opening, opening + LINE))
    (tmp_path / "numerics").symlink_to(Path(__file__).parent)
    found = json.loads(output(sys.executable, "-c", SCRIPT, cwd=tmp_path))
    assert found["names"][0] == "fp16" and found["allowed"].startswith("one of fp16, int4")
    assert round(found["ratio"], 2) == round(14.8 / 2.2, 2)
    assert not found["needed torch"]
    assert found["decoded"] == [1 + 2**-10]
