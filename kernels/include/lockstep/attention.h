#pragma once

// The attention operators, over the kernels that the engine uses.
//
// B is the batch, Sq the query length, Sk a sequence's key length after any append, H the query
// heads, Hk the key and value heads (H is a multiple of Hk), and D the head size, from 1 to 256.
// Queries are float16, bfloat16 or, on the CPU, float32. Outputs and new keys and values have the
// queries' type. A cache has that type too, or is FP8. Indices are int32 unless noted.
//
// A bad call throws `Error`, whose `param()` names the argument, before anything is written. On a
// GPU the values of indices are checked later, by a kernel: see `OperatorContext::check_indices`.

#include <lockstep/dtype.h>
#include <lockstep/error.h>
#include <lockstep/export.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

namespace lockstep {

/// The device of host memory. Any other device is a CUDA device's number.
inline constexpr int kHostDevice = -1;

/// A tensor that somebody else owns. Only outputs and caches are written through.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::float32;
  std::vector<int64_t> shape = {};
  /// In elements, and 1 for the last dimension. Empty means dense.
  std::vector<int64_t> strides = {};
  int device = kHostDevice;
};

/// Where operators run. One thread at a time may use a context.
class LOCKSTEP_API OperatorContext {
 public:
  /// Operators finish before they return. With 0 threads, it takes every core that it may use.
  static OperatorContext cpu(int threads = 0);
  /// Operators are queued on a `cudaStream_t`, which may be capturing a graph. The context must
  /// outlive that work, and any graph that holds it.
  static OperatorContext cuda(int device, void* stream = nullptr);

  OperatorContext(OperatorContext&&) noexcept;
  OperatorContext& operator=(OperatorContext&&) noexcept;
  ~OperatorContext();

  /// Later calls use this stream. It changes nothing on the CPU.
  void set_stream(void* stream);
  /// On a GPU, a call with an index out of range leaves the caches as they were, gives no result,
  /// and raises the context's error flag. This waits for the stream and, if the flag is up, lowers
  /// it and throws what the first such call would have thrown on the CPU. A later call with
  /// indices that finds the flag up throws too.
  void check_indices();

 private:
  friend class Call;
  struct State;
  explicit OperatorContext(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

/// The query at position p keeps keys from `p - left` to `p + right`. -1 is unbounded.
struct Window {
  int left = -1;
  int right = -1;
};

/// How the query at position p scores key j. Queries are the last Sq positions of their sequence.
/// A query with no key left gives zeros, and a log-sum-exp of minus infinity.
struct Scoring {
  std::optional<float> scale = {};  ///< Of the dot product. The default is 1 / sqrt(D).
  float softcap = 0;                ///< Above 0, `s = softcap * tanh(s / softcap)`.
  /// float32 [H] or [B, H]. Adds `-slope * |p - j|`.
  std::optional<TensorView> alibi_slopes = {};
  /// float32 [H, 2 * R + 1], dense. Adds the head's element `R + clamp(j - p, -R, R)`.
  std::optional<TensorView> relative_bias = {};
  Window window_size = {};
};

/// An FP8 cache's stored value times its scale is the real one. Other caches ignore the scales.
struct CacheScales {
  float k_scale = 1;
  float v_scale = 1;
};

struct KvCacheOptions {
  /// [B, Snew, Hk, D], both or neither. They are written into the caches at `cache_seqlens`.
  std::optional<TensorView> k = {};
  std::optional<TensorView> v = {};
  /// [positions, R / 2] in the queries' type or float32, both or neither, and only with `k`. The
  /// first R dimensions turn: new key t by position `cache_seqlens + t`, and query i by
  /// `cache_seqlens + i` when causal or windowed, and otherwise by `cache_seqlens`.
  std::optional<TensorView> rotary_cos = {};
  std::optional<TensorView> rotary_sin = {};
  bool rotary_interleaved = true;  ///< Pairs are (2n, 2n + 1). If false, (n, n + R / 2).
  /// How many keys are cached: one number, or [B]. Left out, the whole cache is valid.
  std::variant<std::monostate, int, TensorView> cache_seqlens = {};
  std::optional<TensorView> cache_batch_idx = {};  ///< [B]: each sequence's row of the caches.
  std::optional<TensorView> cache_leftpad = {};    ///< [B]: keys before this index are ignored.
  std::optional<TensorView> block_table = {};      ///< [B, max_blocks]
  bool causal = false;
  Scoring scoring = {};
  CacheScales scales = {};
  int num_splits = 0;  ///< How many parts the keys are split into; 0 chooses.
  std::optional<TensorView> softmax_lse = {};  ///< An output: float32 [B, H, Sq].
};

/// `out` and `q` are [B, Sq, H, D]. The caches are [Bc, Smax, Hk, D] or, with a block table,
/// [blocks, page, Hk, D] with any page size.
LOCKSTEP_API void flash_attn_with_kvcache(OperatorContext& context, const TensorView& out,
                                          const TensorView& q, const TensorView& k_cache,
                                          const TensorView& v_cache,
                                          const KvCacheOptions& options = {});

struct VarlenOptions {
  int max_seqlen_q = 0;                        ///< At least the longest sequence's queries.
  int max_seqlen_k = 0;                        ///< At least the longest sequence's keys.
  std::optional<TensorView> block_table = {};  ///< [B, max_blocks]
  bool causal = false;
  Scoring scoring = {};
  CacheScales scales = {};
  std::optional<TensorView> softmax_lse = {};  ///< An output: float32 [H, total_q].
};

/// Packed sequences, which may be empty. `out` and `q` are [total_q, H, D]. `k` and `v` are
/// [total_k, Hk, D] or, with a block table, [blocks, page, Hk, D]. The running sums of the lengths
/// are [B + 1] and start at 0.
LOCKSTEP_API void flash_attn_varlen_func(OperatorContext& context, const TensorView& out,
                                         const TensorView& q, const TensorView& k,
                                         const TensorView& v, const TensorView& cu_seqlens_q,
                                         const TensorView& cu_seqlens_k,
                                         const VarlenOptions& options);

/// Two caches of [blocks, Hk, block_size, D].
struct PagedCache {
  TensorView key_cache;
  TensorView value_cache;
  CacheScales scales = {};
};

/// With `kb = j / block_size` and `qb = p / block_size`, key j is kept if `kb > qb - local_blocks`
/// or `(kb + offset) % vert_stride == 0`. The offset is `(tp_rank * H + head) * step + 1`, or for a
/// negative step `(tp_rank * Hk + kv_head) * -step + 1`. Skipped blocks are not read.
struct BlockSparsePattern {
  int local_blocks = 0;
  int vert_stride = 0;  ///< The pattern is on above 1.
  int block_size = 64;
  int head_sliding_step = 0;
  int tp_rank = 0;
};

struct DecodeOptions {
  int max_seq_len = 0;  ///< At least the longest sequence.
  Scoring scoring = {};
  BlockSparsePattern blocksparse = {};
};

/// One query a sequence. `output` and `query` are [B, H, D], `block_tables` [B, max_blocks], and
/// `seq_lens` [B]. A sequence of length 0 leaves its output row untouched.
LOCKSTEP_API void paged_attention_v1(OperatorContext& context, const TensorView& output,
                                     const TensorView& query, const PagedCache& cache,
                                     const TensorView& block_tables, const TensorView& seq_lens,
                                     const DecodeOptions& options);

/// What the first pass leaves for each partition of `kKeys` keys. The tensors are dense, with
/// parts enough for `max_seq_len`. Parts past a sequence's end are left alone.
struct PartitionStates {
  static constexpr int kKeys = 512;
  TensorView exp_sums;    ///< float32 [B, H, parts]: the sum of `exp(s - largest)`.
  TensorView max_logits;  ///< float32 [B, H, parts]: the largest score.
  TensorView tmp_output;  ///< [B, H, parts, D]: the normalised output.
};

/// `paged_attention_v1` in two passes: the first fills `states`, and the second merges them.
LOCKSTEP_API void paged_attention_v2(OperatorContext& context, const TensorView& output,
                                     const PartitionStates& states, const TensorView& query,
                                     const PagedCache& cache, const TensorView& block_tables,
                                     const TensorView& seq_lens, const DecodeOptions& options);

struct PagedAttentionOptions {
  /// [B, Sq, Hk, D], both or neither. Without them the operator only reads the cache.
  std::optional<TensorView> k = {};
  std::optional<TensorView> v = {};
  /// [B], int32 or int64: how many of a sequence's rows are real. The default is all.
  std::optional<TensorView> query_lens = {};
  /// [B or 1, Sq, Smax], in uint8, float32, float16 or bfloat16. It replaces the causal rule, and
  /// keeps the entries above 0.
  std::optional<TensorView> mask = {};
  Scoring scoring = {};
  int partition_len = 0;  ///< Keys a partition, a multiple of the block size; 0 chooses.
};

/// Prefill or decode in padded shapes. `out` and `q` are [B, Sq, H, D], `seq_positions` [B] (int32
/// or int64), and `block_tables` [B, max_blocks]. Row i's key and value are written at position
/// `seq_positions[b] + i`, and then it attends, causally unless there is a mask. Padding rows write
/// nothing and give zeros.
LOCKSTEP_API void paged_attention(OperatorContext& context, const TensorView& out,
                                  const TensorView& q, const PagedCache& cache,
                                  const TensorView& seq_positions, const TensorView& block_tables,
                                  const PagedAttentionOptions& options = {});

/// Writes token t of `key` and `value`, [tokens, Hk, D], to slot `slot_mapping[t]` (int32 or
/// int64), which is `block * block_size + offset`. A negative slot is skipped.
LOCKSTEP_API void reshape_and_cache(OperatorContext& context, const TensorView& key,
                                    const TensorView& value, const PagedCache& cache,
                                    const TensorView& slot_mapping);

/// Copies blocks within each cache, whose first of four dimensions is its blocks. `block_mapping`
/// is [pairs, 2], int32 or int64, of (source, destination). No block may be the destination of one
/// pair and appear in another.
LOCKSTEP_API void copy_blocks(OperatorContext& context, std::span<const TensorView> key_caches,
                              std::span<const TensorView> value_caches,
                              const TensorView& block_mapping);

/// Copies blocks from one pool to another. Each pool is on the host or on the context's device, and
/// `block_mapping`, as in `copy_blocks`, is on the host.
LOCKSTEP_API void swap_blocks(OperatorContext& context, const TensorView& src,
                              const TensorView& dst, const TensorView& block_mapping);

/// Attention over some keys: [B, Sq, H, D] with float32 [B, H, Sq], or [total_q, H, D] with
/// [H, total_q]. A log-sum-exp of either infinity marks a row that saw no key.
struct AttentionState {
  TensorView out;
  TensorView lse;
};

/// Joins results over disjoint keys. `merged` may be `a` or `b`.
LOCKSTEP_API void merge_attention_states(OperatorContext& context, const AttentionState& merged,
                                         const AttentionState& a, const AttentionState& b);

}  // namespace lockstep
