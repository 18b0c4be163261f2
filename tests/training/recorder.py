"""Checks, on a CPU, that a CUDA graph could replay some code."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class OperationRecorder(TorchDispatchMode):
    """Records every operation with its tensor shapes and scalar arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "profiler" not in str(operation):
            self.calls.append((operation, [getattr(leaf, "shape", leaf) for leaf in tree_leaves((args, kwargs))]))
        return operation(*args, **kwargs or {})

    def assert_replays_as(self, other):
        assert self.calls == other.calls
        operations = {operation for operation, _ in self.calls}
        sync_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        synchronizing_operations = {operation for operation in operations if sync_tags & set(operation.tags)}
        assert synchronizing_operations <= {
            torch.ops.aten.index.Tensor
        }  # which is tagged for boolean masks; ours are integers
        assert torch.ops.aten.lift_fresh.default not in operations  # a constant that would be copied from the host
