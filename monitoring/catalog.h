#pragma once

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "monitoring/metrics.h"

namespace lockstep {

/// One engine's series in a registry that others may share. They have a prefix and some labels in
/// common, and leave the registry when this is destroyed.
class Catalog {
 public:
  explicit Catalog(const MetricsConfig& config);
  ~Catalog();
  Catalog(const Catalog&) = delete;
  Catalog& operator=(const Catalog&) = delete;

  prometheus::Gauge& gauge(const char* name, const char* help, prometheus::Labels labels = {});
  prometheus::Counter& counter(const char* name, const char* help, prometheus::Labels labels = {});
  prometheus::Histogram& histogram(const char* name, const char* help,
                                   const prometheus::Histogram::BucketBoundaries& buckets);

  /// Its own series alone.
  std::vector<prometheus::MetricFamily> collect() const;

 private:
  template <typename Metric, typename... Args>
  Metric& add(prometheus::detail::Builder<Metric> builder, const char* name, const char* help,
              prometheus::Labels labels, const Args&... args);

  std::string prefix_;
  prometheus::Labels labels_;
  std::shared_ptr<prometheus::Registry> registry_;
  std::set<std::pair<std::string, prometheus::Labels>> series_;
  std::vector<std::function<void()>> removals_;
};

}  // namespace lockstep
