"""Guard bytes around buffers. They are NaN in every format, to detect out-of-bounds reads too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..reference import Mismatch

GUARD_BYTE, GUARD_SIZE = 0xFF, 4096
_ALLOCATORS = (torch.ops.aten.new_empty, torch.ops.aten.empty_strided)


class Guards(TorchDispatchMode):
    """Allocates guarded buffers. As a dispatch mode, it also guards bitlane's own allocations:
    outputs, repacked weights and workspaces."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Each entry is a buffer, its expected contents, and the view of it that may be written.
        self._buffers: list[tuple[Tensor, Tensor | int, Tensor | None]] = []

    def get_buffer_count(self) -> int:
        return len(self._buffers)

    def allocate_output(self, like: Tensor, strides: Sequence[int], offset: int = 0) -> Tensor:
        """Returns a tensor that starts `offset` bytes after an aligned address. The gaps between
        its rows are guarded too."""
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(like.shape, strides, strict=True)
        )
        size = span * like.itemsize if like.numel() else 0
        buffer = like.new_full((2 * GUARD_SIZE + offset + size,), GUARD_BYTE, dtype=torch.uint8)
        inner = buffer[GUARD_SIZE + offset : -GUARD_SIZE]
        self._buffers.append((buffer, GUARD_BYTE, _view_as_bytes(inner, like, strides)))
        return inner.view(like.dtype).as_strided(like.shape, strides)

    def copy_input(self, values: Tensor, strides: Sequence[int], offset: int = 0) -> Tensor:
        """Returns a guarded copy of `values`, which `check` requires to be unmodified."""
        guarded = self.allocate_output(values, strides, offset).copy_(values)
        buffer = self._buffers.pop()[0]
        self._buffers.append((buffer, buffer.clone(), None))
        return guarded

    def check(self) -> None:
        """Raises `Mismatch` if a guard byte or an input was modified. Overwrites the outputs."""
        for buffer, expected, writable in self._buffers:
            if writable is not None:
                writable.fill_(GUARD_BYTE)
            if (changed := buffer != expected).any():
                raise Mismatch(
                    f"byte {int(changed.nonzero()[0]) - GUARD_SIZE} of a buffer of "
                    f"{len(buffer) - 2 * GUARD_SIZE} bytes was written, and should not have been"
                )

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator.namespace == "bitlane" and args and isinstance(args[0], Tensor):
            with self:  # Re-enter the mode, which is off here, to guard the workspace.
                key = torch._C.DispatchKey.CUDA if args[0].is_cuda else torch._C.DispatchKey.CPU
                return operator._op_dk(key, *args)
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket in _ALLOCATORS:
            return self.allocate_output(result, result.stride())
        return result


def _view_as_bytes(memory: Tensor, like: Tensor, strides: Sequence[int]) -> Tensor:
    size = like.itemsize
    return memory.as_strided((*like.shape, size), (*(size * stride for stride in strides), 1))
