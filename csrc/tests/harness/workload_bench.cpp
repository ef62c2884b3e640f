// Times a family's workloads through the C++ API: `<program> [--variant N] [--profile]`. With
// --profile, it launches each workload once between cudaProfilerStart and cudaProfilerStop.
#include <cuda_profiler_api.h>

#include <algorithm>
#include <exception>
#include <iostream>
#include <print>
#include <span>
#include <string>

#include "benchmark/timing_runs.h"
#include "bitlane/core/variants.h"
#include "tests/harness/workload.h"

namespace bitlane::harness {
namespace {

using Workloads = std::vector<std::unique_ptr<Workload>>;

double count_bytes(const std::vector<const GpuTensor*>& tensors) {
  double bytes = 0;
  for (const GpuTensor* tensor : tensors) bytes += static_cast<double>(tensor->bytes());
  return bytes;
}

/// Returns enough copies of `benchmark_case` that cycling through them evicts the inputs from L2,
/// up to `kMaxCopies`. It verifies the results of bitlane and of the baseline on the first copy.
Workloads make_cold_copies(const WorkloadCase& benchmark_case) {
  constexpr double kColdBytes = 200e6;
  constexpr std::size_t kMaxCopies = 256;
  Workloads copies;
  do {
    copies.push_back(benchmark_case.make());
  } while (static_cast<double>(copies.size()) * count_bytes(copies[0]->get_inputs()) < kColdBytes &&
           copies.size() < kMaxCopies);
  if (const char* baseline_name = copies[0]->get_baseline_name()) {
    copies[0]->poison_outputs();
    copies[0]->run_baseline(nullptr);
    require(copies[0]->compute_error_ratio() <= 1, "the result of ", baseline_name, " is wrong on ",
            benchmark_case.name);
  }
  copies[0]->poison_outputs();
  copies[0]->run(nullptr);
  require(copies[0]->compute_error_ratio() <= 1, "the result is wrong on ", benchmark_case.name);
  return copies;
}

using RunMethod = void (Workload::*)(Stream) const;

UniqueHandle<cudaGraphExec_t> capture_graph(const Workloads& copies, std::size_t launch_count,
                                            RunMethod call, Stream stream) {
  arch::check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal),
                   "starting a capture");
  for (std::size_t index = 0; index < launch_count; ++index)
    (*copies[index % copies.size()].*call)(stream);
  const auto graph = make_unique_handle(
      cudaGraphDestroy, [&](cudaGraph_t* handle) { return cudaStreamEndCapture(stream, handle); });
  return make_unique_handle(cudaGraphExecDestroy, [&](cudaGraphExec_t* handle) {
    return cudaGraphInstantiate(handle, graph.get());
  });
}

/// Returns the microseconds per launch in a CUDA graph: element 0 for bitlane, and element 1 for
/// the baseline if there is one. Their timing runs are interleaved.
std::vector<double> measure_graph_microseconds(const Workloads& copies, Stream stream) {
  const std::size_t launch_count = std::max<std::size_t>(copies.size(), 4);
  std::vector<UniqueHandle<cudaGraphExec_t>> graphs;
  graphs.push_back(capture_graph(copies, launch_count, &Workload::run, stream));
  if (copies[0]->get_baseline_name() != nullptr)
    graphs.push_back(capture_graph(copies, launch_count, &Workload::run_baseline, stream));
  const auto replay = [&](int index) {
    arch::check_cuda(cudaGraphLaunch(graphs[index].get(), stream), "replaying a graph");
  };
  const bool use_cooldown = copies[0]->count_flops() > 0;
  std::vector<double> times = time_in_runs(replay, static_cast<int>(graphs.size()),
                                           make_gpu_stopwatch(stream), use_cooldown);
  for (double& time : times) time /= static_cast<double>(launch_count);
  return times;
}

double measure_host_microseconds(const Workload& workload, Stream stream) {
  constexpr int kCalls = 50;
  const auto call = [&] { workload.run(stream); };
  const double total_microseconds = make_host_stopwatch()(call, [&] {
    for (int iteration = 0; iteration < kCalls; ++iteration) call();
  });
  arch::check_cuda(cudaStreamSynchronize(stream), "running kernels");
  return total_microseconds / kCalls;
}

void run_benchmarks(const Suite& suite) {
  cudaDeviceProp gpu{};
  arch::check_cuda(cudaGetDeviceProperties(&gpu, 0), "reading the device's properties");
  const Bandwidth bandwidth = measure_bandwidth();
  const auto stream = make_unique_handle(cudaStreamDestroy, cudaStreamCreate);
  std::println("{} through C++, on {}: copy {:.2f} TB/s", suite.family, gpu.name,
               bandwidth.copy / 1e6);
  std::println("{:<44} {:>9} {:>8} {:>9} {:>8} {:>15}", "Case", "Graph, us", "Host, us",
               "% of copy", "TFLOP/s", "Error/tolerance");
  for (const WorkloadCase& benchmark_case : suite.benchmark_cases) {
    const Workloads copies = make_cold_copies(benchmark_case);
    const Workload& workload = *copies[0];
    const std::vector<double> times = measure_graph_microseconds(copies, stream.get());
    const double time = times[0];
    const double host_microseconds = measure_host_microseconds(workload, stream.get());
    const double bytes = count_bytes(workload.get_inputs()) + count_bytes(workload.get_outputs());
    std::println("{:<44} {:9.1f} {:8.1f} {:8.0f}% {:8.0f} {:15.2f}", benchmark_case.name, time,
                 host_microseconds, 100 * bytes / time / bandwidth.copy,
                 workload.count_flops() / time / 1e6, workload.compute_error_ratio());
    if (times.size() > 1) std::println("  {:<42} {:9.1f}", workload.get_baseline_name(), times[1]);
  }
}

void launch_for_profilers(const Suite& suite) {
  Workloads workloads;
  for (const WorkloadCase& benchmark_case : suite.benchmark_cases) {
    workloads.push_back(benchmark_case.make());
    workloads.back()->run(nullptr);
  }
  arch::check_cuda(cudaDeviceSynchronize(), "running kernels");
  cudaProfilerStart();
  for (const auto& workload : workloads) workload->run(nullptr);
  arch::check_cuda(cudaDeviceSynchronize(), "running kernels");
  cudaProfilerStop();
}

void run(std::span<char*> arguments) {
  const Suite suite = make_family_suite();
  bool profile = false;
  for (std::size_t index = 1; index < arguments.size(); ++index) {
    const std::string option = arguments[index];
    if (option == "--variant" && index + 1 < arguments.size()) {
      force_variant(suite.family, std::stoi(arguments[++index]));
    } else {
      require(option == "--profile", "the options are --variant N and --profile, got ", option);
      profile = true;
    }
  }
  const std::string unsupported_reason = find_obstacle(suite.family, 0);
  if (profile) {
    require(unsupported_reason.empty(), "profiling needs a GPU: ", unsupported_reason);
    launch_for_profilers(suite);
  } else if (unsupported_reason.empty()) {
    run_benchmarks(suite);
  } else {
    std::println("Skipping the C++ benchmark, which needs a GPU: {}", unsupported_reason);
  }
}

}  // namespace
}  // namespace bitlane::harness

int main(int argument_count, char** arguments) {
  try {
    bitlane::harness::run(std::span(arguments, argument_count));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
