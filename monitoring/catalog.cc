#include "monitoring/catalog.h"

#include <prometheus/check_names.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "core/fail.h"

namespace lockstep {
namespace {

constexpr std::array<std::string_view, 7> kOwnLabels = {
    "model_name", "state", "rank", "finished_reason", "block_size", "num_gpu_blocks", "le"};

/// Prometheus drops a whole scrape for one label that is not UTF-8, and a model may be named after
/// any folder. Quotes, backslashes and newlines are the serializer's to escape.
std::string valid_utf8(std::string_view text) {
  std::string valid;
  while (!text.empty()) {
    utf8proc_int32_t code_point = 0;
    const auto size = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                       std::ssize(text), &code_point);
    valid += size > 0 ? text.substr(0, size) : "\uFFFD";
    text.remove_prefix(size > 0 ? size : 1);
  }
  return valid;
}

}  // namespace

Catalog::Catalog(const MetricsConfig& config)
    : prefix_(config.prefix),
      labels_{{"model_name", valid_utf8(config.model_name)}, {"engine", "0"}},
      registry_(config.registry ? config.registry : std::make_shared<prometheus::Registry>()) {
  if (!prometheus::CheckMetricName(prefix_ + "name")) {
    reject_field("metrics_prefix",
                 "--metrics-prefix '{}' cannot start a metric's name; use letters, digits, '_' "
                 "and ':', and do not begin with a digit or '__'",
                 prefix_);
  }
  for (const auto& [name, value] : config.labels) {
    if (std::ranges::count(kOwnLabels, name) > 0 || (name == "expert" && config.experts > 0)) {
      reject_field("metrics_labels", "the metrics have a label '{}' already; choose another name",
                   name);
    }
    labels_[name] = valid_utf8(value);
  }
}

Catalog::~Catalog() {
  for (const auto& remove : removals_) remove();
}

// The labels are the series', and not the family's, so that engines can share a family.
template <typename Metric, typename... Args>
Metric& Catalog::add(prometheus::detail::Builder<Metric> builder, const char* name,
                     const char* help, prometheus::Labels labels, const Args&... args) {
  const std::string full_name = prefix_ + name;
  labels.insert(labels_.begin(), labels_.end());
  try {
    prometheus::Family<Metric>& family = builder.Name(full_name).Help(help).Register(*registry_);
    if (family.Has(labels)) {
      reject_field(
          "metrics_labels",
          "the registry has {} for this model already; give each engine its own metrics_labels",
          full_name);
    }
    Metric& metric = family.Add(labels, args...);
    removals_.emplace_back([&family, &metric] { family.Remove(&metric); });
    series_.emplace(full_name, std::move(labels));
    return metric;
  } catch (const std::invalid_argument& error) {
    reject_field(
        "metrics_labels",
        "cannot register {} ({}); a label's name has only letters, digits and '_', and the "
        "registry must have no metric of another kind by this name",
        full_name, error.what());
  }
}

prometheus::Gauge& Catalog::gauge(const char* name, const char* help, prometheus::Labels labels) {
  return add(prometheus::BuildGauge(), name, help, std::move(labels));
}

prometheus::Counter& Catalog::counter(const char* name, const char* help,
                                      prometheus::Labels labels) {
  return add(prometheus::BuildCounter(), name, help, std::move(labels));
}

prometheus::Histogram& Catalog::histogram(const char* name, const char* help,
                                          const prometheus::Histogram::BucketBoundaries& buckets) {
  return add(prometheus::BuildHistogram(), name, help, {}, buckets);
}

std::vector<prometheus::MetricFamily> Catalog::collect() const {
  std::vector<prometheus::MetricFamily> families = registry_->Collect();
  for (prometheus::MetricFamily& family : families) {
    std::erase_if(family.metric, [&](const prometheus::ClientMetric& metric) {
      prometheus::Labels labels;
      for (const auto& label : metric.label) labels[label.name] = label.value;
      return !series_.contains({family.name, labels});
    });
  }
  std::erase_if(families, [](const auto& family) { return family.metric.empty(); });
  return families;
}

}  // namespace lockstep
