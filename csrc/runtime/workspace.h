#pragma once

#include <cstddef>
#include <cstdint>

#include "bitlane/core/arena.h"
#include "bitlane/gemm.h"

namespace bitlane {

/// Returns `bytes` bytes from `allocator`. Throws if `allocator` is empty, or if it returns a null
/// pointer or one that is not aligned to 16 bytes.
inline void* allocate_workspace(const WorkspaceAllocator& allocator, std::size_t bytes) {
  require(allocator != nullptr, "scratch must be given for these operands, which need ", bytes,
          " bytes");
  void* memory = allocator(bytes);
  require(memory != nullptr && reinterpret_cast<std::uintptr_t>(memory) % 16 == 0,
          "scratch must give ", bytes, " bytes that are aligned to 16, got the address ", memory);
  return memory;
}

/// Returns `allocate_buffers(arena)` for an arena in memory from `allocator`. `allocate_buffers` is
/// called twice: the first call only computes the workspace size.
template <class AllocateBuffers>
auto allocate_workspace_buffers(const WorkspaceAllocator& allocator,
                                AllocateBuffers allocate_buffers) {
  Arena sizing_arena;
  allocate_buffers(sizing_arena);
  Arena arena(allocate_workspace(allocator, sizing_arena.bytes()));
  return allocate_buffers(arena);
}

}  // namespace bitlane
