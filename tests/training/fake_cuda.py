"""Running CUDA code without a GPU, on tensors that have a device, shape and dtype but no data."""

from collections import defaultdict
from contextlib import contextmanager
from graphlib import TopologicalSorter
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)

# Their formulas read a value on real tensors, but take another branch on fake ones.
_SYNCHRONIZING_GRADIENTS = ("ProdBackward", "CumprodBackward")


class GraphViolationError(Exception):
    """An operation that a CUDA graph cannot capture."""


class GraphGuard(TorchDispatchMode):
    """Raises GraphViolationError on a host tensor, a host synchronization or a data-dependent shape."""

    def __init__(self):
        super().__init__()
        self.operation_count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace != "aten":
            return operation(*args, **kwargs or {})
        self.operation_count += 1
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if torch.Tag.data_dependent_output in operation.tags:
            raise GraphViolationError(f"{operation}: host synchronization")
        # Indexing has the tag for the sake of boolean masks.
        is_static_index = operation == torch.ops.aten.index.Tensor and all(t.dtype != torch.bool for t in inputs[1:])
        if torch.Tag.dynamic_output_shape in operation.tags and not is_static_index:
            raise GraphViolationError(f"{operation}: data-dependent shape")
        if operation == torch.ops.aten.lift_fresh.default or any(tensor.is_cpu for tensor in inputs):
            raise GraphViolationError(f"{operation}: host tensor")
        if operation == torch.ops.aten._fused_sgd_.tensor_lr:  # in place, and it has no fake implementation
            return None
        result = operation(*args, **kwargs or {})
        if any(isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in tree_leaves(result)):
            raise GraphViolationError(f"{operation}: host tensor")
        return result


@contextmanager
def use_fake_cuda():
    """Make new tensors fake, and let them be on CUDA. Existing ones are treated as fake CPU tensors."""
    with (
        FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False),
        # Copying a fake tensor would copy its mode, whose references to storages would then be freed twice.
        patch.object(FakeTensorMode, "__deepcopy__", lambda mode, _: mode, create=True),
        patch("torch.nn.Module._apply", _replace_tensors),
        patch("torch.Tensor.backward", _run_backward),
        patch("torch.amp.autocast_mode.torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
        patch("torch.cuda.is_bf16_supported", return_value=True),
    ):
        yield


@torch.no_grad()
def _replace_tensors(root, convert):
    """Implement `Module.to` by assignment. Torch would swap fake tensors in place, which fails on weak references."""
    for module in root.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(convert(weight).detach(), weight.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, convert(buffer))
    return root


@torch.no_grad()
def _run_backward(loss):
    """Call each node of the autograd graph in order. Torch's engine would ask the driver for its streams."""
    children, pending = {}, [loss.grad_fn]
    while pending:
        if (node := pending.pop()) not in children:
            children[node] = [child for child, _ in node.next_functions if child is not None]
            pending += children[node]
    gradients = defaultdict(dict, {loss.grad_fn: {0: torch.ones_like(loss)}})
    for node in reversed(list(TopologicalSorter(children).static_order())):
        if node.name().startswith(_SYNCHRONIZING_GRADIENTS):
            raise GraphViolationError(f"{node.name()}: host synchronization")
        if hasattr(node, "variable"):
            node.variable.grad = torch.empty_like(node.variable).copy_(gradients[node][0])
            continue
        results = getattr(node, "apply", node)(*map(gradients[node].get, range(len(node._input_metadata))))
        for (child, index), result in zip(node.next_functions, tree_leaves(results), strict=True):
            if child is not None and result is not None:
                metadata = child._input_metadata[index]
                gradients[child][index] = result.sum_to_size(metadata.shape).to(metadata.dtype)
