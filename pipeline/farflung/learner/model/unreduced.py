"""DDP averages the gradients only of the parameters that were trainable when it wrapped the model."""

from collections.abc import Iterable

from torch import nn

UNREDUCED = (
    "a parameter was unfrozen after DistributedDataParallel wrapped the model, so each rank trains it on its own "
    "gradients alone; wrap the model with find_unused_parameters=True before freezing it, or use FSDP2"
)


def has_unreduced(modules: Iterable[nn.Module]) -> bool:
    for wrapper in modules:
        if isinstance(wrapper, nn.parallel.DistributedDataParallel) and wrapper.logger is not None:
            reduced = wrapper._get_ddp_logging_data().get("num_parameter_tensors")
            parameters = wrapper.module.named_parameters()
            trainable = sum(p.requires_grad and name not in wrapper.parameters_to_ignore for name, p in parameters)
            if reduced is not None and trainable > reduced and wrapper.process_group.size() > 1:
                return True
    return False
