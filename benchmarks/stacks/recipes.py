"""Each stack's own commands, to train and to evaluate. They run in a folder that `inputs.prepare` has filled."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from benchmarks import ROOT

ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HOME": "cache", "WANDB_MODE": "offline", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENT |= dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "AXOLOTL_DO_NOT_TRACK", "DO_NOT_TRACK"), "1")
ENVIRONMENT |= {"GRADIO_ANALYTICS_ENABLED": "False", "AWS_EC2_METADATA_DISABLED": "true"}
RATE = 3e-3


def _flags(**values: object) -> list[str]:
    return [word for key, value in values.items() for word in (f"--{key}", str(value))]


def _config(name: str, **values: object) -> str:
    Path(name).write_text(json.dumps(values))  # JSON is YAML
    return name


@dataclass(frozen=True)
class Stack:
    environment: str | None = None
    """Its folder in .venv/stacks, if it has one."""
    batch: int = 8

    def program(self, name: str) -> str:
        here = Path(sys.executable).parent
        return str((ROOT / ".venv/stacks" / self.environment / "bin" if self.environment else here) / name)

    def train(self, steps: int, output: str) -> list[str]:
        raise NotImplementedError

    def evaluate(self, model: str) -> list[str]:
        raise NotImplementedError

    def saved(self, output: str) -> dict[str, torch.Tensor]:
        return load_file(f"{output}/model.safetensors")

    def exported(self, folder: str) -> dict[str, torch.Tensor]:
        return load_file(f"{folder}/model.safetensors")

    def as_input(self, folder: str) -> str:
        """The stack's own output, or an export, as its evaluation takes it."""
        return folder

    def held_out_loss(self, folder: str) -> float:
        done = subprocess.run(self.evaluate(self.as_input(folder)), capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stdout[-2000:] + done.stderr[-3000:])
        return self.read_loss(done.stdout + done.stderr)

    def read_loss(self, output: str) -> float:
        return float(re.findall(r"eval_loss\W+(\d+\.\d+)", output)[-1])


_TRAINER = {"learning_rate": RATE, "lr_scheduler_type": "cosine", "logging_steps": 4, "save_strategy": "no"}
_ON_CPU = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "gradient_checkpointing": False}


@dataclass(frozen=True)
class Trl(Stack):
    method: str = "sft"

    def _command(self, model: str, **values: object) -> list[str]:
        own = {"dataset_name": "text" if self.method == "sft" else "pairs", "per_device_train_batch_size": self.batch}
        if self.method == "grpo":
            own |= {"reward_funcs": "rewards.spaces", "num_generations": 2, "max_completion_length": 4}
        flags = _flags(model_name_or_path=model, **own | _TRAINER | _ON_CPU | values)
        return [self.program("python"), "-m", f"trl.scripts.{self.method}", *flags]

    def train(self, steps: int, output: str) -> list[str]:
        return self._command("base", max_steps=steps, warmup_steps=steps // 20, output_dir=output)

    def evaluate(self, model: str) -> list[str]:
        """TRL's commands evaluate only while they train."""
        return self._command(model, max_steps=1, learning_rate=0, eval_strategy="epoch", output_dir="evaluated")


class LlamaFactory(Stack):
    def _command(self, name: str, **values: object) -> list[str]:
        own = {"stage": "pt", "finetuning_type": "full", "dataset_dir": ".", "cutoff_len": 64, "packing": False}
        return [self.program("llamafactory-cli"), "train", _config(name, **own | _ON_CPU | values)]

    def train(self, steps: int, output: str) -> list[str]:
        length = {"max_steps": steps, "warmup_steps": steps // 20, "per_device_train_batch_size": self.batch}
        values = {"model_name_or_path": "base", "do_train": True, "dataset": "train", "output_dir": output}
        return self._command(f"{output}.yaml", **values | length | _TRAINER)

    def evaluate(self, model: str) -> list[str]:
        values = {"model_name_or_path": model, "do_eval": True, "eval_dataset": "test", "output_dir": "evaluated"}
        return self._command("evaluate.yaml", **values)


class Axolotl(Stack):
    def _command(self, verb: str, **values: object) -> list[str]:
        own = {"datasets": [{"path": "text/train.jsonl", "type": "completion"}], "sequence_len": 128}
        own |= {"micro_batch_size": self.batch, "gradient_accumulation_steps": 1, "learning_rate": RATE, "bf16": False}
        own |= {"optimizer": "adamw_torch", "dataset_num_proc": 1, "dataloader_num_workers": 0, "save_strategy": "no"}
        path = f"PATH={self.program('')}:{os.environ['PATH']}"  # where it looks for `accelerate`
        return ["env", path, "axolotl", verb, _config(f"{values['output_dir']}.yaml", **own | values)]

    def train(self, steps: int, output: str) -> list[str]:
        length = {"max_steps": steps, "num_epochs": 100, "warmup_steps": steps // 20, "logging_steps": 10}
        return self._command("train", base_model="base", output_dir=output, **length)

    def evaluate(self, model: str) -> list[str]:
        held_out = [{"path": "text/test.jsonl", "type": "completion", "split": "train"}]
        return self._command("evaluate", base_model=model, output_dir="evaluated", test_datasets=held_out)


_READ_CHECKPOINT = """
import sys, torch, safetensors.torch, torch.distributed.checkpoint as dcp
listed = dcp.FileSystemReader(sys.argv[1]).read_metadata().state_dict_metadata
tensors = {name: torch.empty(one.size) for name, one in listed.items() if name.endswith(".weight")}
dcp.load(tensors, checkpoint_id=sys.argv[1], no_dist=True)
safetensors.torch.save_file(tensors, sys.argv[1] + "/weights.safetensors")
"""
"""For the stack's own Python, since an older PyTorch cannot read a newer one's checkpoint."""


@dataclass(frozen=True)
class Titan(Stack):
    ranks: int = 1
    tensor_parallel: int = 1

    def _command(self, **values: object) -> list[str]:
        module = "benchmarks.stacks.titan_on_cpu"
        torchrun = (self.program("python"), "-m", "torch.distributed.run", f"--nproc-per-node={self.ranks}")
        config = f"TINY={json.dumps(values | {'tensor_parallel': self.tensor_parallel, 'batch': self.batch})}"
        return [
            "env",
            config,
            *torchrun,
            "--master-addr=127.0.0.1",
            "-m",
            module,
            *_flags(module=module, config="tiny"),
        ]

    def train(self, steps: int, output: str) -> list[str]:
        return self._command(steps=steps, output=output, data="titan-train", rate=RATE / 2)

    def saved(self, output: str) -> dict[str, torch.Tensor]:
        last = max(Path(output, "checkpoint").glob("step-*"), key=lambda path: int(path.name[5:]))
        subprocess.run([self.program("python"), "-W", "ignore", "-c", _READ_CHECKPOINT, last], check=True)
        return load_file(last / "weights.safetensors")

    def exported(self, folder: str) -> dict[str, torch.Tensor]:
        """The checkpoints of 0.3 split the fused attention weights, here of 16 heads of 16."""
        tensors = super().exported(folder)
        for name in [name for name in tensors if ".wqkv." in name and self.environment == "torchtitan"]:
            parts = tensors.pop(name).view(16, 3, 16, -1).unbind(1)
            tensors |= {
                name.replace("wqkv", f"w{one}"): part.flatten(0, 1) for one, part in zip("qkv", parts, strict=True)
            }
        return tensors

    def as_input(self, folder: str) -> str:
        is_export = Path(folder, "model.safetensors").exists()
        dcp.save(
            self.exported(folder) if is_export else self.saved(folder), checkpoint_id=f"{folder}-dcp", no_dist=True
        )
        return str(Path(f"{folder}-dcp").absolute())

    def evaluate(self, model: str) -> list[str]:
        """Steps at a rate of 0."""
        return self._command(steps=30, output=f"{model}-evaluated", data="titan-test", rate=0.0, load=model)

    def read_loss(self, output: str) -> float:
        return fmean(map(float, re.findall(r"loss: +(\d+\.\d+)", output)))


STACKS = {
    "torchtitan": Titan("torchtitan"),
    "torchtitan-0.4": Titan("torchtitan-0.4"),
    "trl": Trl(),
    "axolotl": Axolotl("axolotl"),
    "llamafactory": LlamaFactory("llamafactory"),
}
