#pragma once

// The implementations of each heavy operation, and the order in which a back end tries them.
//
// To add one, list it in `kOperations` and give it a case where its operation calls `Choices::run`.
// The check at start-up then runs it alone on the model's shapes, compares it with the plain one,
// and times it. Nothing here needs a CUDA header.

#include <lockstep/error.h>

#include <array>
#include <string>
#include <string_view>

namespace lockstep {

enum class Operation {
  product,
  quantized_product,
  experts,
  prefill_attention,
  decode_attention,
  small_all_reduce
};

enum class Implementation {
  none,
  plain,         ///< Obviously right, and slow. It takes any arguments.
  own,           ///< Our kernels on tensor cores.
  cublaslt,      ///< For quantised weights, after unpacking them into scratch memory.
  cublaslt_fp8,  ///< It rounds the activations to FP8.
  cudnn,
  nccl,  ///< The plain all-reduce.
  nccl_symmetric
};

/// Implementations, the preferred first. Any `none` comes last.
using Ranking = std::array<Implementation, 4>;

/// A product has a ranking for up to 16 rows, one for up to 256, and one for more.
inline constexpr int kRowClasses = 3;
constexpr int row_class(int rows) { return rows <= 16 ? 0 : rows <= 256 ? 1 : 2; }

struct OperationInfo {
  std::string_view name;
  Ranking ranking;  ///< All of its implementations, in the order for when nothing is measured.
  bool by_rows = false;
};

/// In the order of `Operation`. CUDA 12.2 cannot evaluate `std::to_array`.
inline constexpr auto kOperations = [] {
  using enum Implementation;
  return std::array<OperationInfo, 6>{{
      {"16-bit product", {cublaslt, plain}, true},
      {"quantised product", {cublaslt_fp8, cublaslt, own, plain}, true},
      {"experts", {own, plain}},
      // What comes after one that takes any arguments serves only once the check has put it first.
      {"prefill attention", {own, plain, cudnn}},
      {"decode attention", {own, plain}},
      {"small all-reduce", {nccl, nccl_symmetric}},
  }};
}();

constexpr const OperationInfo& info_of(Operation operation) {
  return kOperations[static_cast<size_t>(operation)];
}

constexpr std::string_view name_of(Implementation implementation) {
  constexpr std::array kNames = {"none",         "plain", "own",  "cuBLASLt",
                                 "cuBLASLt FP8", "cuDNN", "NCCL", "NCCL symmetric"};
  return kNames[static_cast<size_t>(implementation)];
}

/// No implementation in a ranking takes these arguments. Nothing has been queued.
struct Declined : Error {
  explicit Declined(Operation operation)
      : Error(ErrorCode::failed, "no implementation of the " +
                                     std::string(info_of(operation).name) +
                                     " that is right on this GPU takes this shape") {}
};

/// A ranking for each operation. The check at start-up drops from them what is wrong, and sorts the
/// rest by time.
class Choices {
 public:
  Choices() {
    for (size_t i = 0; i < kOperations.size(); ++i) rankings_[i].fill(kOperations[i].ranking);
    // For few rows, unpacking or rounding apart would cost more than it saves.
    using enum Implementation;
    for (const int rows : {0, 1})
      ranking(Operation::quantized_product, rows) = {own, cublaslt_fp8, cublaslt, plain};
  }

  Ranking& ranking(Operation operation, int row_class) {
    return rankings_[static_cast<size_t>(operation)][row_class];
  }
  const Ranking& ranking(Operation operation, int row_class) const {
    return rankings_[static_cast<size_t>(operation)][row_class];
  }
  /// For any number of rows.
  void set(Operation operation, const Ranking& ranking) {
    rankings_[static_cast<size_t>(operation)].fill(ranking);
  }

  /// Calls `attempt` with one implementation after another until it returns true. For one that does
  /// not take its arguments, or that this GPU lacks, it queues nothing and returns false.
  template <typename Attempt>
  void run(Operation operation, int rows, Attempt attempt) const {
    for (const Implementation which : ranking(operation, row_class(rows))) {
      if (which != Implementation::none && attempt(which)) return;
    }
    throw Declined(operation);
  }

  /// The check may drop implementations, but leaves their order as it is.
  bool fixed = false;

 private:
  std::array<std::array<Ranking, kRowClasses>, kOperations.size()> rankings_{};
};

}  // namespace lockstep
