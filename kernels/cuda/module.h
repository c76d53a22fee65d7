#pragma once

// The kernels' half of the CUDA module, and its loader. Nothing here needs a CUDA header.

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "core/logger.h"
#include "kernels/backend.h"
#include "kernels/cuda/choices.h"
#include "kernels/operator_device.h"

namespace lockstep {

struct GpuInfo {
  std::string name;
  std::string uuid;
  size_t memory_bytes = 0;
  int compute_capability = 0;  ///< 90 for sm_90.
  int multiprocessors = 0;
  std::string obstacle;  ///< Why the kernels do not run on it. Empty if they do.
};

struct GpuOptions {
  int device = 0;
  DType weight_type = DType::bfloat16;  ///< float16 or bfloat16.
  bool graphs = true;
  Logger log;
  Choices choices;
  /// A value then depends on no other row of its batch, and the partial type is float64, in which
  /// sums are exact. Products and attention have one implementation each, whatever the choices.
  bool deterministic = false;
};

/// A back end whose replays are CUDA graphs.
class GpuBackend : public Backend {
 public:
  /// Records what `work` queues for the replays of this size, and runs none of it. The work has run
  /// before, since libraries load code and connect ranks on first use, which a capture forbids. If
  /// this throws, the back end still works.
  virtual void record(int size, const std::function<void()>& work) = 0;
  /// Drops the graphs. From now on `replay_size` is 0.
  virtual void stop_replaying() = 0;
  /// They start as the options'. A graph keeps those that it was recorded with.
  virtual Choices& choices() = 0;
};

/// The module is loaded on demand, so the library runs without CUDA.
class KernelModule {
 public:
  virtual ~KernelModule() = default;

  /// The versions of the driver and the libraries, on one line.
  virtual std::string versions() const = 0;
  /// The GPUs that this process can see. Throws, saying what is missing, if there is none.
  virtual std::vector<GpuInfo> devices() const = 0;
  /// Those of such a back end. This makes no context.
  virtual BackendTraits traits(const GpuOptions& options) const = 0;
  virtual std::unique_ptr<GpuBackend> make_backend(const GpuOptions& options) const = 0;
  /// For the public operators, which run on their caller's streams.
  virtual std::unique_ptr<OperatorDevice> make_operator_device(int device) const = 0;
  /// Reads a host's memory on a GPU, after the work on that GPU's default stream.
  virtual void copy_to_host(int device, const void* from, void* to, size_t bytes) const = 0;
};

/// The numbers of the GPUs that the kernels run on. Throws, saying why, if there is none.
std::vector<int> usable_gpus(const KernelModule& module);

/// The module's one exported function. It returns null to a caller of another version.
using CudaEntryPoint = const KernelModule*(const char* version);
inline constexpr const char* kCudaEntryPoint = "lockstep_cuda_module";
/// Raise the last number with any change to a type that crosses into the module.
inline constexpr const char* kCudaInterfaceVersion = LOCKSTEP_VERSION "/6";

/// The file that `LOCKSTEP_CUDA_MODULE` names, or else the module installed with this code.
std::string cuda_module_path();
/// A file that is installed beside that module or with this code, or else empty.
std::string find_companion(const std::string& name);
/// The files of this process's libraries whose names start with one of `stems`.
std::vector<std::string> loaded_libraries(const std::vector<std::string>& stems);

/// Loads the module, by default that one. It stays loaded. Throws, saying what is missing.
const KernelModule& load_cuda_kernels();
const KernelModule& load_cuda_kernels(const std::string& path);

}  // namespace lockstep
