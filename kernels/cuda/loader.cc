#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <string_view>

#include "core/fail.h"
#include "kernels/cuda/module.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kModuleName = "liblockstep_cuda.so";

/// The folder of the library or program that this code is linked into.
fs::path own_folder() {
  Dl_info info{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_folder), &info, reinterpret_cast<void**>(&object),
          RTLD_DL_LINKMAP);
  const bool in_library = object != nullptr && *object->l_name != '\0';
  std::error_code ignored;
  return fs::canonical(in_library ? object->l_name : "/proc/self/exe", ignored).parent_path();
}

/// Empty if it is in neither `first` nor the folders that this code is installed with.
std::string find_file(const std::string& name, const fs::path& first) {
  const fs::path folder = own_folder();
  for (const fs::path& place : {first, folder, folder.parent_path() / "lib"}) {
    std::error_code ignored;
    if (fs::exists(place / name, ignored)) return place / name;
  }
  return {};
}

void* open_module(const fs::path& path) {
  std::error_code ignored;
  if (!fs::exists(path, ignored)) {
    reject("the CUDA module {} does not exist; correct or unset LOCKSTEP_CUDA_MODULE",
           path.string());
  }
  if (void* handle = dlopen(fs::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL)) return handle;
  const std::string_view reason = dlerror();
  if (reason.find("cannot open shared object file") != std::string_view::npos) {
    reject(
        "the CUDA module {} needs a library that is missing ({}); install cuBLAS and NCCL, or add "
        "their folder to LD_LIBRARY_PATH",
        path.string(), reason);
  }
  reject("the CUDA module {} cannot be loaded ({}); build it again", path.string(), reason);
}

}  // namespace

std::vector<int> usable_gpus(const KernelModule& module) {
  const std::vector<GpuInfo> gpus = module.devices();
  std::vector<int> usable;
  for (int index = 0; index < std::ssize(gpus); ++index) {
    if (gpus[index].obstacle.empty()) usable.push_back(index);
  }
  if (usable.empty()) reject("{}", gpus.front().obstacle);
  return usable;
}

const KernelModule& load_cuda_kernels(const std::string& path) {
  auto* entry = reinterpret_cast<CudaEntryPoint*>(dlsym(open_module(path), kCudaEntryPoint));
  if (entry == nullptr) {
    reject("{} is not Lockstep's CUDA module; correct or unset LOCKSTEP_CUDA_MODULE", path);
  }
  const KernelModule* module = entry(kCudaInterfaceVersion);
  if (module == nullptr) {
    reject("the CUDA module {} is not of this version of Lockstep ({}); build the two together",
           path, kCudaInterfaceVersion);
  }
  return *module;
}

const KernelModule& load_cuda_kernels() { return load_cuda_kernels(cuda_module_path()); }

std::string cuda_module_path() {
  const char* named = std::getenv("LOCKSTEP_CUDA_MODULE");
  if (named != nullptr && *named != '\0') return named;
  if (std::string found = find_file(kModuleName, own_folder()); !found.empty()) return found;
  reject(
      "this build has no CUDA module ({} is not in {}); install the CUDA toolkit and build with "
      "-DLOCKSTEP_CUDA=ON",
      kModuleName, own_folder().string());
}

std::string find_companion(const std::string& name) {
  return find_file(name, fs::absolute(cuda_module_path()).parent_path());
}

std::vector<std::string> loaded_libraries(const std::vector<std::string>& stems) {
  std::vector<std::string> paths;
  const auto note = [](dl_phdr_info* object, size_t, void* to) {
    std::error_code ignored;
    static_cast<std::vector<std::string>*>(to)->push_back(
        fs::canonical(object->dlpi_name, ignored));
    return 0;
  };
  dl_iterate_phdr(note, &paths);
  std::erase_if(paths, [&](const std::string& path) {
    const std::string name = fs::path(path).filename();
    return std::ranges::none_of(stems, [&](const auto& stem) { return name.starts_with(stem); });
  });
  return paths;
}

}  // namespace lockstep
