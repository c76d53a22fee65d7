#include "runtime/worker/tensor_file.h"

#include <dlpack/dlpack.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <utility>

#include "core/arithmetic.h"
#include "core/fail.h"
#include "kernels/cuda/module.h"
#include "parallel/transport/agreement.h"
#include "parallel/world/placement.h"

namespace lockstep {
namespace {

constexpr size_t kPieceBytes = size_t{4} << 20;

/// As safetensors spells it.
std::string_view type_name(const std::string& name, DLDataType type) {
  // These came with DLPack 1.1.
  constexpr int kE4m3 = 10;
  constexpr int kE5m2 = 12;
  constexpr int kE8m0 = 14;
  constexpr struct {
    int code;
    int bits;
    std::string_view name;
  } kTypes[] = {{kDLFloat, 16, "F16"},   {kDLFloat, 32, "F32"}, {kDLFloat, 64, "F64"},
                {kDLBfloat, 16, "BF16"}, {kE4m3, 8, "F8_E4M3"}, {kE5m2, 8, "F8_E5M2"},
                {kE8m0, 8, "F8_E8M0"},   {kDLInt, 8, "I8"},     {kDLInt, 16, "I16"},
                {kDLInt, 32, "I32"},     {kDLInt, 64, "I64"},   {kDLUInt, 8, "U8"},
                {kDLBool, 8, "BOOL"}};
  for (const auto& known : kTypes) {
    if (type.code == known.code && type.bits == known.bits && type.lanes == 1) return known.name;
  }
  reject("the tensor {} has a type that no checkpoint has (DLPack code {}, {} bits); convert it",
         name, type.code, type.bits);
}

/// A `DLTensor` that has been checked.
class GivenTensor {
 public:
  explicit GivenTensor(const NamedTensor& given) {
    const std::string& name = given.name;
    if (given.dl_tensor == nullptr) reject("the tensor {} is null; pass a DLTensor", name);
    const auto& tensor = *static_cast<const DLTensor*>(given.dl_tensor);
    type = type_name(name, tensor.dtype);
    element_ = bytes = tensor.dtype.bits / 8;
    const DLDeviceType place = tensor.device.device_type;
    if (place == kDLCUDA || place == kDLCUDAManaged) {
      gpu_ = tensor.device.device_id;
    } else if (place != kDLCPU && place != kDLCUDAHost) {
      reject("the tensor {} is on a device of DLPack type {}; move it to the CPU or a CUDA device",
             name, static_cast<int>(place));
    }
    bool valid = tensor.ndim == 0 || (tensor.ndim > 0 && tensor.shape != nullptr);
    if (valid) shape.assign(tensor.shape, tensor.shape + tensor.ndim);
    strides_.resize(shape.size());
    for (size_t axis = shape.size(); valid && axis-- > 0;) {
      strides_[axis] = tensor.strides != nullptr ? tensor.strides[axis] * element_ : bytes;
      valid = shape[axis] >= 0 && !__builtin_mul_overflow(bytes, shape[axis], &bytes);
    }
    if (!valid) reject("the tensor {} has no valid shape; fill in its DLTensor", name);
    if (bytes > 0 && tensor.data == nullptr) reject("the tensor {} has no data; load it", name);
    data_ = static_cast<const char*>(tensor.data) + tensor.byte_offset;
  }

  /// Appends its elements, row-major.
  void write_to(const Descriptor& file) const {
    if (bytes == 0) return;
    std::string fetched;
    const char* data = gpu_ ? fetch(fetched) : data_;
    // The last axes, as far as they are dense, make one run.
    int64_t run = element_;
    size_t outer = shape.size();
    for (; outer > 0 && (strides_[outer - 1] == run || shape[outer - 1] == 1); --outer)
      run *= shape[outer - 1];
    if (outer == 0) return file.write({data, static_cast<size_t>(bytes)});
    std::string piece;
    std::vector<int64_t> index(outer);
    for (int64_t left = bytes; left > 0; left -= run) {
      piece.append(data, run);
      if (piece.size() >= kPieceBytes) file.write(std::exchange(piece, {}));
      size_t axis = outer - 1;
      for (; axis > 0 && index[axis] == shape[axis] - 1; --axis)
        data -= std::exchange(index[axis], 0) * strides_[axis];
      ++index[axis];
      if (left > run) data += strides_[axis];
    }
    file.write(piece);
  }

  std::string_view type;
  std::vector<int64_t> shape;
  int64_t bytes = 0;

 private:
  /// Copies all the memory that it spans to the host, and gives its first element there.
  const char* fetch(std::string& to) const {
    int64_t before = 0;
    int64_t after = element_;
    for (size_t axis = 0; axis < shape.size(); ++axis)
      (strides_[axis] < 0 ? before : after) += std::abs(strides_[axis]) * (shape[axis] - 1);
    to.resize(before + after);
    load_cuda_kernels().copy_to_host(*gpu_, data_ - before, to.data(), to.size());
    return to.data() + before;
  }

  const char* data_ = nullptr;
  int64_t element_ = 0;
  std::vector<int64_t> strides_;  ///< In bytes.
  std::optional<int> gpu_;
};

std::string unique_name() {
  std::random_device random;
  return fmt::format("lockstep-weights-{:08x}{:08x}", random(), random());
}

/// The first of these paths that leads to a file of that name, or null.
std::unique_ptr<Descriptor> open_copy(const std::vector<std::string>& paths,
                                      const std::string& name) {
  for (const std::string& path : paths) {
    std::error_code elsewhere;
    if (std::filesystem::read_symlink(path, elsewhere).string().find(name) != std::string::npos)
      return std::make_unique<Descriptor>(path, O_RDONLY);
  }
  return nullptr;
}

bool may_share_memory() {
  const char* wanted = std::getenv("LOCKSTEP_SHARED_MEMORY");
  return wanted == nullptr || std::string_view(wanted) != "0";
}

/// From rank 0's file to those of the ranks that have one.
void broadcast_file(Communicator& host, const TensorFile* own) {
  const bool sends = host.rank() == 0;
  uint64_t size = sends ? own->file().size() : 0;
  host.broadcast(&size, sizeof(size));
  if (sends) own->file().seek(0);
  std::string piece;
  std::exception_ptr failure;  // The others must not be left in a broadcast.
  for (uint64_t done = 0; done < size; done += piece.size()) {
    const size_t count = std::min<uint64_t>(size - done, kPieceBytes);
    piece.clear();
    if (sends) own->file().read(piece, count);
    piece.resize(count);
    host.broadcast(piece.data(), count);
    try {
      if (!sends && own != nullptr && !failure) own->file().write(piece);
    } catch (const Error&) {
      failure = std::current_exception();
    }
  }
  together(host, [&] {
    if (failure) std::rethrow_exception(failure);
  });
}

}  // namespace

TensorFile::TensorFile(std::string name) : name_(std::move(name)) {
  const int made = memfd_create(name_.c_str(), MFD_CLOEXEC);
  if (made < 0) fail("cannot make a file in memory for the tensors: {}", errno_text());
  const std::unique_ptr<const int, void (*)(const int*)> closes(&made,
                                                                [](const int* fd) { close(*fd); });
  file_ = std::make_unique<Descriptor>(fmt::format("/proc/self/fd/{}", made), O_RDWR);
}

TensorFile::TensorFile(std::span<const NamedTensor> tensors) : TensorFile(unique_name()) {
  if (tensors.empty()) reject("the update has no tensors; pass at least one");
  std::vector<GivenTensor> given;
  nlohmann::json header;
  int64_t end = 0;
  for (const NamedTensor& each : tensors) {
    if (header.contains(each.name)) reject("the tensor {} is given twice; drop one", each.name);
    const GivenTensor& tensor = given.emplace_back(each);
    header[each.name] = {{"dtype", tensor.type},
                         {"shape", tensor.shape},
                         {"data_offsets", {end, end + tensor.bytes}}};
    end += tensor.bytes;
  }
  std::string text = header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  const uint64_t length = round_up(text.size(), 8);
  text.resize(length, ' ');
  file_->write({reinterpret_cast<const char*>(&length), sizeof(length)});
  file_->write(text);
  for (const GivenTensor& tensor : given) tensor.write_to(*file_);
}

std::string TensorFile::path() const {
  return fmt::format("/proc/{}/fd/{}", getpid(), file_->get());
}

std::shared_ptr<const Checkpoint> share_tensors(Communicator& host, const TensorFile* tensors) {
  std::string name = tensors != nullptr ? tensors->name() : "";
  broadcast_text(host, name);
  std::optional<TensorFile> copy;
  const TensorFile* own = tensors;
  const bool leads_host = find_placement(host).local_rank == 0;
  together(host, [&] {
    if (own == nullptr && leads_host) own = &copy.emplace(name);
  });
  const std::vector<std::string> paths = all_gather(host, own != nullptr ? own->path() : "");
  std::unique_ptr<Descriptor> shared;
  together(host, [&] {
    if (own == nullptr && may_share_memory()) shared = open_copy(paths, name);
    if (own == nullptr && !shared) own = &copy.emplace(name);
  });
  if (std::ranges::max(all_gather(host, copy.has_value())) > 0) broadcast_file(host, own);
  std::shared_ptr<const Checkpoint> checkpoint;
  together(host, [&] {
    checkpoint = std::make_shared<Checkpoint>(shared ? *shared : own->file(), "the update");
  });
  return checkpoint;
}

}  // namespace lockstep
