// From Prometheus's text format to the figures that the page shows. NaN stands for "no data".
"use strict";

const SAMPLE = /^([\w:]+)(?:\{(.*)\})? (\S+)/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;
const LANDMARK = "num_requests_running";

function parseSample(line) {
  const [, name, labelText = "", value] = SAMPLE.exec(line) ?? [];
  const labels = {};
  for (const [, key, text] of labelText.matchAll(LABEL)) {
    labels[key] = text.replace(/\\(.)/gs, (_, escaped) => (escaped === "n" ? "\n" : escaped));
  }
  return { name, labels, value: Number(value) };
}

/** One reading of the metrics. Names are asked for without the prefix, whatever it is. */
class Scrape {
  constructor(text, time) {
    this.time = time;
    this.samples = text.split("\n").map(parseSample).filter((sample) => sample.name);
    const landmark = this.samples.find((sample) => sample.name.endsWith(LANDMARK));
    this.prefix = landmark?.name.slice(0, -LANDMARK.length);
  }

  get loaded() {
    return this.prefix !== undefined;
  }

  series(name) {
    return this.samples.filter((sample) => sample.name === this.prefix + name);
  }

  /** The sum of the series that have these labels. */
  value(name, labels = {}) {
    return this.series(name)
      .filter((sample) => Object.keys(labels).every((key) => sample.labels[key] === labels[key]))
      .reduce((sum, sample) => sum + sample.value, 0);
  }

  /** Counters fall only when the server has started again. */
  continues(earlier) {
    return ["prompt_tokens_total", "generation_tokens_total", "rank_compute_seconds_total"]
      .every((name) => this.value(name) >= earlier.value(name));
  }
}

/** What happened between two scrapes. */
class Interval {
  constructor(before, after) {
    this.before = before;
    this.after = after;
  }

  increase(name, labels) {
    return this.after.value(name, labels) - this.before.value(name, labels);
  }

  rate(name, labels) {
    return this.increase(name, labels) / (this.after.time - this.before.time);
  }

  /** The median, p90 and p99, interpolated within a bucket as histogram_quantile does. */
  percentiles(name) {
    const buckets = this.after.series(`${name}_bucket`).map(({ labels: { le } }) => ({
      bound: le === "+Inf" ? Infinity : Number(le),
      count: this.increase(`${name}_bucket`, { le }),
    }));
    return [0.5, 0.9, 0.99].map((share) => {
      const place = share * buckets.at(-1)?.count;
      if (!(place > 0)) return NaN;
      const index = buckets.findIndex((bucket) => bucket.count >= place);
      const [low, high] = [buckets[index - 1] ?? { bound: 0, count: 0 }, buckets[index]];
      if (high.bound === Infinity) return low.bound;
      const within = (place - low.count) / (high.count - low.count);
      return low.bound + within * (high.bound - low.bound);
    });
  }
}

function rankFigures(interval) {
  // A front's replicas have their ranks numbered through.
  const order = ({ labels: a }, { labels: b }) => a.engine - b.engine || a.rank - b.rank;
  const ranks = interval.after.series("rank_kv_cache_bytes").sort(order);
  return ranks.map(({ labels: { engine, rank }, value }, place) => ({
    rank: place,
    cacheBytes: value,
    compute: interval.rate("rank_compute_seconds_total", { engine, rank }),
    collective: interval.rate("rank_collective_seconds_total", { engine, rank }),
  }));
}

function figuresBetween(before, after) {
  const interval = new Interval(before, after);
  const ranks = rankFigures(interval);
  const compute = ranks.map((rank) => rank.compute);
  const pools = after.series("cache_config_info").map(({ labels }) => labels);
  const blocks = pools.reduce((sum, pool) => sum + Number(pool.num_gpu_blocks), 0);
  return {
    config: { ...pools[0], num_gpu_blocks: String(blocks) },
    running: after.value("num_requests_running"),
    waiting: after.value("num_requests_waiting"),
    generated: interval.rate("generation_tokens_total"),
    prompt: interval.rate("prompt_tokens_total"),
    finished: interval.rate("e2e_request_latency_seconds_count"),
    firstToken: interval.percentiles("time_to_first_token_seconds"),
    betweenTokens: interval.percentiles("inter_token_latency_seconds"),
    wholeRequest: interval.percentiles("e2e_request_latency_seconds"),
    usage: after.value("kv_cache_usage_perc") / pools.length,
    blocks: ["used", "cached", "free"].map((state) => after.value("kv_cache_blocks", { state })),
    hits: interval.rate("prefix_cache_hits_total"),
    hitRate: interval.increase("prefix_cache_hits_total") /
      interval.increase("prefix_cache_queries_total"),
    preemptions: interval.rate("num_preemptions_total"),
    evictions: interval.rate("kv_cache_evictions_total"),
    ranks,
    imbalance: (Math.max(...compute) * ranks.length) / compute.reduce((a, b) => a + b, 0),
  };
}

/** Figures over time. A point with no figures is a break in the lines. */
class Timeline {
  static LOOKBACK_SECONDS = 10;
  static KEPT_SECONDS = 900;

  points = [];
  #recent = [];

  add(scrape) {
    if (this.#recent.length && !scrape.continues(this.#recent.at(-1))) this.interrupt(scrape.time);
    this.#recent.push(scrape);
    while (this.#recent[1]?.time <= scrape.time - Timeline.LOOKBACK_SECONDS) this.#recent.shift();
    this.#push({ time: scrape.time, figures: figuresBetween(this.#recent[0], scrape) });
  }

  interrupt(time) {
    this.#recent = [];
    this.#push({ time });
  }

  #push(point) {
    this.points.push(point);
    while (this.points[0].time < point.time - Timeline.KEPT_SECONDS) this.points.shift();
  }
}
