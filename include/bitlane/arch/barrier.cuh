#pragma once

#include <cutlass/arch/barrier.h>

#include <cstdint>
#include <cute/arch/util.hpp>

#include "bitlane/arch/warp.cuh"

namespace bitlane::arch {

BITLANE_DEVICE void compiler_fence() { asm volatile("" ::: "memory"); }

/// An mbarrier in shared memory that guards ordinary loads and stores. CUTLASS's barrier requires
/// SM90, and does not stop the compiler from reordering those accesses across it.
class Barrier {
 public:
  BITLANE_DEVICE void init(int arrival_count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;"
                 :
                 : "r"(address()), "r"(arrival_count)
                 : "memory");
  }

  /// Waits until the phase with parity `phase` completes. Before SM90, all lanes of the warp must
  /// call this together.
  BITLANE_DEVICE void wait(std::uint32_t phase) {
#if __CUDA_ARCH__ >= 900
    Native::wait(&state_, phase);
    compiler_fence();
#else
    // Before SM90, a warp can only poll, and sleeping frees its issue slots for other warps. The
    // warp vote proves to the compiler that the warp stays converged.
    while (!__all_sync(kAllLanes, has_completed(phase))) __nanosleep(20);
#endif
  }

  /// Every thread that accessed the guarded memory must arrive individually, because racecheck
  /// cannot track one lane that arrives on behalf of its warp.
  BITLANE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" : : "r"(address()) : "memory");
  }

  /// Arrives once the copies that this thread has started with `cp_async_zfill` are complete.
  BITLANE_DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" : : "r"(address()) : "memory");
  }

  // The remaining methods require SM90.

  /// Arrives at the barrier with the same shared-memory offset in CTA `rank` of the cluster.
  BITLANE_DEVICE void arrive_remote(int rank) {
    compiler_fence();
    Native::arrive(&state_, rank, 1U);
  }

  BITLANE_DEVICE void arrive_and_expect_tx(int bytes) {
    Native::arrive_and_expect_tx(&state_, bytes);
  }

  BITLANE_DEVICE std::uint64_t* native() { return &state_; }

 private:
  using Native = cutlass::arch::ClusterTransactionBarrier;

  BITLANE_DEVICE std::uint32_t address() { return cute::cast_smem_ptr_to_uint(&state_); }

  BITLANE_DEVICE bool has_completed(std::uint32_t phase) {
    std::uint32_t completed;
    asm volatile(
        "{ .reg .pred done;\n"
        "mbarrier.test_wait.parity.shared.b64 done, [%1], %2;\n"
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(completed)
        : "r"(address()), "r"(phase)
        : "memory");
    return completed != 0;
  }

  std::uint64_t state_;
};

/// Named barrier IDs. ID 0 is reserved for `__syncthreads`.
enum class NamedBarrier : std::uint8_t { kEpilogue = 1, kPartitionsK };

/// Synchronizes `thread_count` threads of the CTA at `barrier`. They must form whole warps.
BITLANE_DEVICE void sync_threads(NamedBarrier barrier, int thread_count) {
  asm volatile("bar.sync %0, %1;" : : "r"(static_cast<int>(barrier)), "r"(thread_count) : "memory");
}

/// Asynchronously stores `values` at the shared-memory offset of `destination` in CTA `rank` of the
/// cluster, and completes the transaction bytes on that CTA's `barrier`.
BITLANE_DEVICE void store_async_cluster(int rank, float4* destination, Barrier& barrier,
                                        float4 values) {
  asm volatile(
      "{ .reg .b32 destination, barrier;\n"
      "mapa.shared::cluster.u32 destination, %0, %2;\n"
      "mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [destination], {%3, %4, %5, %6}, [barrier]; }"
      :
      : "r"(cute::cast_smem_ptr_to_uint(destination)),
        "r"(cute::cast_smem_ptr_to_uint(barrier.native())), "r"(rank), "f"(values.x), "f"(values.y),
        "f"(values.z), "f"(values.w)
      : "memory");
}

}  // namespace bitlane::arch
