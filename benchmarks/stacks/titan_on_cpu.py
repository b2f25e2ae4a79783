"""`torchtitan.train` on the CPU, and the config of a tiny Llama. Nothing here knows of Farflung.

torchtitan has no CPU mode: it asks its device for figures, and has only GPU kernels for attention.
"""

import functools
import importlib
import json
import os
from importlib.metadata import version
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

IS_RECENT = not version("torchtitan").startswith("0.3")
CONTEXT = 32


class Device:
    def __getattr__(self, name):
        answers = {"get_device_name": "CPU", "current_device": 0, "device_count": 1, "memory_stats": {}}
        answers["get_device_properties"] = SimpleNamespace(total_memory=1 << 30)
        return lambda *_, **__: answers.get(name)


def attend(self, *parts, scale=None, enable_gqa=False, **_):
    rows = (part.reshape(-1, CONTEXT, *part.shape[-2:]).transpose(1, 2) for part in parts)
    result = torch.nn.functional.scaled_dot_product_attention(*rows, is_causal=True, scale=scale, enable_gqa=enable_gqa)
    return result.transpose(1, 2).reshape(parts[0].shape)


def tiny():
    flavors = importlib.import_module("torchtitan.models.llama3" + IS_RECENT * ".flavors")
    layers = flavors._build_llama3_layers
    flavors._build_llama3_layers = lambda **options: layers(**options | {"n_layers": 1, "hidden_dim": 256})
    given = SimpleNamespace(**{"load": None} | json.loads(os.environ["TINY"]))
    if IS_RECENT:
        from torchtitan.components.checkpointer import CheckpointManager
        from torchtitan.components.data.text_datasets import DATASETS
        from torchtitan.config.parallelism import ParallelismConfig
        from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

        DATASETS["c4_test"].source.load_dataset_kwargs["data_files"] = f"{given.data}/data.json"
        config = llama3_debugmodel(CONTEXT, parallelism=ParallelismConfig(tensor_parallel_degree=given.tensor_parallel))
        config.training.num_tokens_per_microbatch_per_dp_rank = given.batch * CONTEXT
        config.checkpointer = CheckpointManager.Config(interval=20, initial_load_path=given.load)
        config.optim.optimizer.optimizers[0].lr, schedule = given.rate, config.optim.lr_scheduler
    else:
        from torchtitan.components.optimizer import default_adamw
        from torchtitan.models.llama3.config_registry import llama3_debugmodel_varlen_attn

        config = llama3_debugmodel_varlen_attn()
        config.parallelism.spmd_backend = "partial_dtensor"  # its default needs a later PyTorch
        config.training.seq_len, config.parallelism.tensor_parallel_degree = CONTEXT, given.tensor_parallel
        config.training.local_batch_size = given.batch
        config.checkpoint.enable, config.checkpoint.interval, config.checkpoint.initial_load_path = True, 20, given.load
        config.optimizer, config.dataloader.dataset_path, schedule = (
            default_adamw(given.rate),
            given.data,
            config.lr_scheduler,
        )
    config.training.steps, schedule.warmup_steps, config.debug.seed = given.steps, given.steps // 20, 1
    config.hf_assets_path, config.dump_folder = "base", given.output
    config.training.mixed_precision_param, config.training.disable_cuda_graphs = "float32", True
    return config


if __name__ == "__main__":
    utils.device_type, utils.device_module = "cpu", Device()
    import torchtitan.distributed.utils
    import torchtitan.train

    attention = importlib.import_module("torchtitan.models.common.attention" + IS_RECENT * ".attention")
    kind = attention.VarlenInnerAttention if IS_RECENT else attention.VarlenAttention
    kind.forward = functools.wraps(kind.forward)(attend)
    torchtitan.distributed.utils.set_pg_timeouts = lambda *_, **__: None
    divide = FSDPModule.set_gradient_divide_factor  # which takes a reduction that Gloo lacks, unless it is told to sum
    FSDPModule.set_gradient_divide_factor = lambda it, by: (divide(it, by), it.set_force_sum_reduction_for_comms(True))
    torchtitan.train.main()
