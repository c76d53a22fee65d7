#include "kernels/check/attention_check.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "kernels/check/attention_reference.h"
#include "kernels/check/workbench.h"

namespace lockstep {
namespace {

enum Stream { kQuery, kKey, kValue, kSlope, kBias, kMask, kShuffle, kSink };

/// Builds a case's tensors, runs it, and compares.
class AttentionRun {
 public:
  AttentionRun(Backend& backend, const AttentionCase& shape)
      : backend_(backend), bench_(backend), shape_(shape), dim_(shape.head_dim) {
    const BackendTraits& traits = backend.traits();
    type_ = shape.layout == CacheOrder::pool ? traits.activation_type : traits.weight_type;
    cache_type_ = shape.cache_type.value_or(traits.weight_type);
    const int kv_heads = shape.query_heads == 0 ? 0 : kv_head_of(shape.query_heads - 1) + 1;
    args_.heads = {shape.query_heads, kv_heads, shape.group, shape.first_head, dim_};
    // Powers of two, so that what the pool stores is exactly what was meant.
    if (size_of(cache_type_) == 1) scales_ = {0.5F, 0.25F};
    describe_batch();
    shape.layout == CacheOrder::pool ? fill_pool() : fill_plain_cache();
    describe_queries();
    describe_score();
    describe_partitions();
  }

  CheckResult run() {
    backend_.attend(args_);
    CheckResult result{.name = "attend"};
    compare(result);
    bench_.check_guards(result);
    return result;
  }

 private:
  struct Scales {
    float keys = 1;
    float values = 1;
  };

  /// Exact outputs, laid out as the device's are, and blank where it must not write.
  struct Expected {
    Values out, log_sum_exp, part_max, part_log_sum, part_out;
  };

  int count() const { return static_cast<int>(shape_.sequences.size()); }
  int id_of(int b) const { return shape_.sequences[b].id < 0 ? b : shape_.sequences[b].id; }
  int first_kv_head() const { return shape_.first_head / shape_.group; }
  int kv_head_of(int h) const { return (shape_.first_head + h) / shape_.group - first_kv_head(); }
  int position_of(int b, int i) const { return spans_[b].key_len - spans_[b].query_len + i; }
  int row_of(int b, int i) const { return b * rows_per_sequence_ + spans_[b].first_row + i; }

  /// Keys before this are outside every query's window, so the sequence no longer owns them.
  int first_owned(int b) const {
    if (shape_.window_left < 0) return 0;
    return std::max(position_of(b, 0), shape_.window_left) - shape_.window_left;
  }

  /// The slot, counted from the first block in use.
  int64_t slot_of(int b, int key) const {
    const int slot = spans_[b].first_slot + key;
    const int64_t block = tables_[spans_[b].table_offset + slot / shape_.block_size];
    return block * shape_.block_size + slot % shape_.block_size;
  }

  Values query_of(int b, int i, int h) const {
    Values query(dim_);
    for (int d = 0; d < dim_; ++d) {
      query[d] = 2 * noise({kQuery, id_of(b), position_of(b, i), shape_.first_head + h, d});
    }
    return rounded(std::move(query), type_);
  }

  /// One head's keys or values as stored, times `scale`.
  Values cached(Stream stream, int b, int kv_head, double scale) const {
    Values values(static_cast<size_t>(spans_[b].key_len) * dim_);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = 2 * noise({stream, id_of(b), first_kv_head() + kv_head, i});
    }
    values = rounded(rounded(std::move(values), type_), cache_type_);
    for (double& value : values) value *= scale;
    return values;
  }

  void describe_batch() {
    SequenceBatch& batch = args_.batch;
    for (const SequenceShape& sequence : shape_.sequences) {
      spans_.push_back({shape_.padded ? 0 : batch.total_queries, sequence.query_len,
                        sequence.key_len, sequence.first_slot, blocks_});
      blocks_ += ceil_div(sequence.first_slot + sequence.key_len, shape_.block_size);
      if (batch.decode_count == batch.count++ && sequence.query_len <= 1) ++batch.decode_count;
      batch.total_queries += sequence.query_len;
      batch.max_query_len = std::max(batch.max_query_len, sequence.query_len);
      batch.max_key_len = std::max(batch.max_key_len, sequence.key_len + shape_.slack);
    }
    if (batch.decode_count < batch.count) {
      batch.total_queries += shape_.slack;
      batch.max_query_len += shape_.slack;
    }
    rows_per_sequence_ = shape_.padded ? batch.max_query_len : 0;
    rows_ = shape_.padded ? count() * batch.max_query_len : batch.total_queries;
    batch.sequences = bench_.put(spans_);

    tables_.resize(blocks_++);  // Block 0 belongs to nobody.
    std::iota(tables_.begin(), tables_.end(), 1);
    std::ranges::sort(tables_, {}, [](int block) { return noise({kShuffle, block}); });
  }

  /// Returns how many blocks lie before those in use.
  int upload_tables(int64_t block_elements) {
    const auto skipped = static_cast<int>(
        block_elements == 0 ? 0 : round_up(ceil_div(shape_.elements_before, block_elements), 256));
    std::vector<int32_t> tables = tables_;
    for (int b = 0; b < count(); ++b) {
      const int given_away = (spans_[b].first_slot + first_owned(b)) / shape_.block_size;
      std::fill_n(tables.begin() + spans_[b].table_offset, given_away, 0);
    }
    for (int32_t& block : tables) block += skipped;
    args_.batch.block_tables = bench_.put(tables);
    return skipped;
  }

  void fill_pool() {
    const int kv_heads = args_.heads.kv_heads;
    const CacheShape pool{cache_type_, shape_.block_size, kv_heads, dim_};
    const size_t block_bytes = Backend::block_bytes(pool);
    const int skipped = upload_tables(static_cast<int64_t>(block_bytes / size_of(cache_type_)));
    const size_t lead = skipped * block_bytes;
    args_.cache = backend_.cache_view(pool, bench_.blank(blocks_ * block_bytes, lead) - lead,
                                      skipped + blocks_);
    args_.cache.keys.scale = scales_.keys;
    args_.cache.values.scale = scales_.values;

    const int width = (shape_.query_heads + 2 * kv_heads) * dim_;
    for (int b = 0; b < count(); ++b) {
      const int tokens = spans_[b].key_len;
      Values qkv(static_cast<size_t>(tokens) * width);
      for (int h = 0; h < 2 * kv_heads; ++h) {
        const Values head = h < kv_heads ? cached(kKey, b, h, scales_.keys)
                                         : cached(kValue, b, h - kv_heads, scales_.values);
        for (int64_t t = 0; t < tokens; ++t) {
          std::copy_n(&head[t * dim_], dim_, &qkv[t * width + (shape_.query_heads + h) * dim_]);
        }
      }
      std::vector<int64_t> slots(tokens, int64_t{skipped} * shape_.block_size);
      for (int t = 0; t < tokens; ++t)
        slots[t] = t < first_owned(b) ? -1 : slots[t] + slot_of(b, t);
      backend_.rotate_and_cache({.qkv = bench_.rows(qkv, type_, tokens, width),
                                 .heads = args_.heads,
                                 .angles = bench_.rows({}, DType::float32, tokens, 0),
                                 .slots = bench_.put(slots),
                                 .cache = args_.cache});
    }
  }

  void fill_plain_cache() {
    const int64_t pitch = dim_ + shape_.gap;
    const bool slot_major = shape_.layout == CacheOrder::slot_major;
    const PagedTensor strides{.block_stride = pitch * args_.heads.kv_heads * shape_.block_size,
                              .slot_stride = slot_major ? pitch * args_.heads.kv_heads : pitch,
                              .head_stride = slot_major ? pitch : pitch * shape_.block_size};
    const int skipped = upload_tables(strides.block_stride);
    args_.cache = {.keys = plain_tensor(kKey, strides, skipped),
                   .values = plain_tensor(kValue, strides, skipped),
                   .dtype = cache_type_,
                   .num_blocks = skipped + blocks_,
                   .block_size = shape_.block_size};
  }

  PagedTensor plain_tensor(Stream stream, PagedTensor tensor, int skipped) {
    Values values(blocks_ * tensor.block_stride, kBlank);
    for (int b = 0; b < count(); ++b) {
      for (int h = 0; h < args_.heads.kv_heads; ++h) {
        const Values head = cached(stream, b, h, 1);
        for (int key = first_owned(b); key < spans_[b].key_len; ++key) {
          const int64_t slot = slot_of(b, key);
          std::copy_n(
              &head[int64_t{key} * dim_], dim_,
              &values[slot / shape_.block_size * tensor.block_stride +
                      slot % shape_.block_size * tensor.slot_stride + h * tensor.head_stride]);
        }
      }
    }
    std::vector<std::byte> stored(values.size() * size_of(cache_type_));
    convert(values.data(), DType::float64, stored.data(), cache_type_, values.size());
    const size_t lead = skipped * tensor.block_stride * size_of(cache_type_);
    std::byte* data = bench_.blank(stored.size(), lead);
    bench_.write(stored.data(), data, stored.size());
    tensor.data = data - lead;
    tensor.scale = stream == kKey ? scales_.keys : scales_.values;
    return tensor;
  }

  /// `rows` has one row for each query and head.
  HeadTensor by_head(const Rows& rows) const {
    const int64_t row_stride = shape_.query_heads * rows.stride;
    return {rows.data, rows.dtype, rows_per_sequence_ * row_stride, row_stride, rows.stride};
  }

  void describe_queries() {
    const int heads = shape_.query_heads;
    Values queries(static_cast<size_t>(rows_) * heads * dim_, kBlank);
    for (int b = 0; b < count(); ++b) {
      for (int i = 0; i < spans_[b].query_len; ++i) {
        for (int h = 0; h < heads; ++h) {
          std::ranges::copy(query_of(b, i, h), &queries[(row_of(b, i) * heads + h) * dim_]);
        }
      }
    }
    args_.query = by_head(bench_.rows(queries, type_, rows_ * heads, dim_, shape_.gap));
    out_ = bench_.rows({}, type_, rows_ * heads, dim_, shape_.gap);
    args_.out = by_head(out_);
    if (!shape_.log_sum_exp) return;
    log_sum_exp_ = bench_.rows({}, DType::float32, rows_ * heads, 1, shape_.gap);
    args_.log_sum_exp = by_head(log_sum_exp_);
  }

  void describe_score() {
    ScoreOptions& score = args_.score;
    score = {.scale = static_cast<float>(shape_.sharpness / std::sqrt(dim_)),
             .softcap = shape_.softcap,
             .bias_radius = shape_.bias_radius,
             .window_left = shape_.window_left,
             .window_right = shape_.window_right,
             .sparsity = shape_.sparsity};
    const bool per_sequence = shape_.slopes == Slopes::per_sequence;
    for (int b = 0; shape_.slopes != Slopes::none && b < (per_sequence ? count() : 1); ++b) {
      for (int h = 0; h < shape_.query_heads; ++h) {
        const double unit = noise({kSlope, b, shape_.first_head + h});
        slopes_.push_back(rounded(0.05 * std::abs(unit), DType::float32));
      }
    }
    if (!slopes_.empty()) score.alibi_slopes = bench_.floats(slopes_);
    score.alibi_sequence_stride = per_sequence ? shape_.query_heads : 0;
    if (shape_.bias_radius > 0) {
      bias_ = noise(kBias, shape_.query_heads * (2 * shape_.bias_radius + 1), DType::float32);
      score.relative_bias = bench_.floats(bias_);
    }
    for (int h = 0; shape_.sinks > 0 && h < shape_.query_heads; ++h) {
      const double unit = noise({kSink, shape_.first_head + h});
      sinks_.push_back(rounded(shape_.sinks * unit, DType::float32));
    }
    if (!sinks_.empty()) score.sinks = bench_.floats(sinks_);
    if (shape_.mask_type) describe_mask(*shape_.mask_type);
  }

  void describe_mask(DType type) {
    const int64_t width = args_.batch.max_key_len;
    mask_ = noise(kMask, rows_ * width, DType::fp8_e4m3);
    for (int64_t row = 1; row < rows_; row += 5) std::fill_n(mask_.begin() + row * width, width, 0);
    args_.score.mask = {bench_.put(mask_, type), type, rows_per_sequence_ * width, width, 0};
  }

  void describe_partitions() {
    args_.partition_len = shape_.partition_len;
    if (!shape_.partition_outputs) return;
    const int parts = ceil_div(args_.batch.max_key_len, shape_.partition_len);
    const size_t states = static_cast<size_t>(count()) * shape_.query_heads * parts;
    args_.partitions = {reinterpret_cast<float*>(bench_.blank(states * sizeof(float))),
                        reinterpret_cast<float*>(bench_.blank(states * sizeof(float))),
                        bench_.blank(states * dim_ * size_of(type_)), parts};
  }

  /// All but the vectors.
  ReferenceRow reference_row(int b, int i, int h) const {
    const ScoreOptions& score = args_.score;
    const size_t bias_width = bias_.empty() ? 0 : 2 * shape_.bias_radius + 1;
    const size_t mask_width = mask_.empty() ? 0 : args_.batch.max_key_len;
    return {.position = position_of(b, i),
            .scale = score.scale,
            .softcap = score.softcap,
            .slope = slopes_.empty() ? 0 : slopes_[b * score.alibi_sequence_stride + h],
            .relative_bias = std::span(bias_).subspan(h * bias_width, bias_width),
            .window_left = score.window_left,
            .window_right = score.window_right,
            .mask = std::span(mask_).subspan(row_of(b, i) * mask_width, mask_width),
            .sparsity = score.sparsity,
            .head = shape_.first_head + h,
            .kv_head = first_kv_head() + kv_head_of(h)};
  }

  void expect_head(int b, int h, Expected& want, AttentionBound& bound,
                   AttentionBound& part_bound) const {
    const Values keys = cached(kKey, b, kv_head_of(h), scales_.keys);
    const Values values = cached(kValue, b, kv_head_of(h), scales_.values);
    for (int i = 0; i < spans_[b].query_len; ++i) {
      const Values query = query_of(b, i, h);
      ReferenceRow row = reference_row(b, i, h);
      row.query = query;
      row.keys = keys;
      row.values = values;
      ReferenceRow with_sink = row;
      if (!sinks_.empty()) with_sink.sink = sinks_[h];
      const SoftmaxState whole = bound.add(with_sink);
      const int at = row_of(b, i) * shape_.query_heads + h;
      std::ranges::copy(whole.output, &want.out[at * dim_]);
      want.log_sum_exp[at] = whole.log_sum_exp();

      for (int n = 0; n < args_.partitions.count; ++n) {
        row.first_key = n * shape_.partition_len;
        row.end_key = row.first_key + shape_.partition_len;
        if (row.first_key >= spans_[b].key_len) break;
        const SoftmaxState part = part_bound.add(row);
        const int state = (b * shape_.query_heads + h) * args_.partitions.count + n;
        want.part_max[state] = part.max_score;
        want.part_log_sum[state] = std::log(part.exp_sum);
        std::ranges::copy(part.output, &want.part_out[state * dim_]);
      }
    }
  }

  void compare(CheckResult& result) {
    const size_t rows = out_.count;
    const size_t states =
        static_cast<size_t>(count()) * shape_.query_heads * args_.partitions.count;
    Expected want{Values(rows * dim_, kBlank), Values(rows, kBlank), Values(states, kBlank),
                  Values(states, kBlank), Values(states * dim_, kBlank)};
    AttentionBound bound(type_);
    AttentionBound part_bound(type_);
    for (int b = 0; b < count(); ++b) {
      for (int h = 0; h < shape_.query_heads; ++h) expect_head(b, h, want, bound, part_bound);
    }

    const auto expect_scores = [&result](std::string_view what, const Values& got, Values exact) {
      Values bounds(exact.size());
      std::ranges::transform(exact, bounds.begin(), AttentionBound::for_score);
      result.expect_near(what, got, exact, bounds);
    };
    result.values = bench_.get(out_);
    result.expect_near("out", result.values, want.out, bound.value());
    std::erase_if(result.values, [](double value) { return std::isnan(value); });
    if (shape_.log_sum_exp) {
      expect_scores("log_sum_exp", bench_.get(log_sum_exp_), std::move(want.log_sum_exp));
    }
    const PartitionOutputs& parts = args_.partitions;
    Values log_sums = bench_.get(parts.exp_sums, DType::float32, states);
    for (double& sum : log_sums) sum = std::log(sum);
    expect_scores("log(exp_sums)", log_sums, std::move(want.part_log_sum));
    expect_scores("max_scores", bench_.get(parts.max_scores, DType::float32, states),
                  std::move(want.part_max));
    result.expect_near("partition outputs", bench_.get(parts.outputs, type_, states * dim_),
                       want.part_out, part_bound.value());
  }

  Backend& backend_;
  Workbench bench_;
  const AttentionCase& shape_;
  int dim_;
  DType type_;
  DType cache_type_;
  Scales scales_;
  int blocks_ = 0;
  int rows_ = 0;
  int rows_per_sequence_ = 0;
  std::vector<SequenceSpan> spans_;
  std::vector<int32_t> tables_;
  Values slopes_, bias_, mask_, sinks_;
  Rows out_, log_sum_exp_;
  AttendArgs args_;
};

}  // namespace

CheckResult check_attention(Backend& backend, const AttentionCase& shape) {
  return AttentionRun(backend, shape).run();
}

}  // namespace lockstep
