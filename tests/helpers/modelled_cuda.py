"""CUDA graphs on the CPU: a capture notes each operator and its tensors, and a replay repeats them.

So, as on a GPU, a replay sees nothing that Python does, and a capture can wait for nothing.
"""

import contextlib
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from relume.training import cuda_graphs

aten = torch.ops.aten
# These read a value, or upload one from the host's pageable memory.
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.lift_fresh}
_INDEXING = {aten.index, aten.index_put_, aten.index_put}


def waits(operator, arguments):
    if operator.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return operator.overloadpacket in _WAITING


class Watch(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        if waits(operator, arguments):
            warnings.warn(f"called a synchronizing CUDA operation: {operator}", stacklevel=2)
        return operator(*arguments, **options or {})


class Graph(TorchDispatchMode):
    """Here capturing also runs the operators, and so stands for the first replay."""

    replays = 0

    def __init__(self):
        super().__init__()
        self._calls, self._has_run = [], True

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        if waits(operator, arguments):
            raise RuntimeError(f"{operator} is not permitted when stream is capturing")
        result = operator(*arguments, **options or {})
        if operator.namespace == "aten" and not operator.is_view:
            self._calls.append((operator, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, arguments, options, result in () if self._has_run else self._calls:
            again = operator(*arguments, **options)
            for kept, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)
        Graph.replays += not self._has_run
        self._has_run = False


def install(patch):
    watches = contextlib.ExitStack()

    def set_sync_debug_mode(mode):
        watches.enter_context(Watch()) if mode == "warn" else watches.close()

    patch.setattr(cuda_graphs, "can_capture", lambda _: True)
    patch.setattr(Graph, "replays", 0)
    for name, stand_in in {
        "Stream": lambda _: torch.cpu.Stream(),
        "current_stream": torch.cpu.current_stream,
        "stream": torch.cpu.stream,
        "graph_pool_handle": lambda: None,
        "CUDAGraph": Graph,
        "graph": lambda graph, *_: graph,
        "set_sync_debug_mode": set_sync_debug_mode,
    }.items():
        patch.setattr(torch.cuda, name, stand_in)
