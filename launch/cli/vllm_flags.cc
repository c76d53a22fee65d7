#include "launch/cli/vllm_flags.h"

#include <algorithm>
#include <array>

namespace lockstep::cli {
namespace {

/// Flags that are treated alike. Each is `--name` or `--name,-n`. An `=` follows if it takes a
/// value, and then its harmless ones between bars; or `...` if it takes several.
struct Row {
  Treatment treatment;
  std::string_view flags;
  std::string_view note;
};

using enum Treatment;

// Those of vLLM 0.36, and older ones that its recipes still use.
constexpr auto kRows = std::to_array<Row>({
    {works,
     "--config= --model= --revision= --tokenizer= --tokenizer-revision= --download-dir= "
     "--hf-overrides= --generation-config= --override-generation-config= --skip-tokenizer-init "
     "--served-model-name... --tensor-parallel-size,-tp= --pipeline-parallel-size,-pp= "
     "--device= --dtype= --kv-cache-dtype= "
     "--max-model-len= --max-num-seqs= --max-num-batched-tokens= --num-gpu-blocks-override= "
     "--kv-cache-memory-bytes= --gpu-memory-utilization= --device-memory-utilization= "
     "--enable-prefix-caching --scheduling-policy= --enforce-eager --log-level= --port= "
     "--api-key... --allowed-origins= --ssl-certfile= --ssl-keyfile= --ssl-ca-certs= "
     "--ssl-cert-reqs= --ssl-ciphers= --default-chat-template-kwargs=",
     "as in vLLM"},
    {works, "--data-parallel-size,-dp=1",
     "each replica has all the experts, and a request outlives its replica"},
    {works, "--kv-events-config=", "the default endpoint is on 127.0.0.1"},
    {works, "--nnodes,-n= --node-rank,-r= --master-addr= --master-port=",
     "the nodes need one `LOCKSTEP_JOB_TOKEN`, unless the address is a loopback one"},
    {works, "--distributed-timeout-seconds=", "it bounds the wait for the other nodes"},
    {works, "--logprobs-mode=", "`raw_logprobs` or `processed_logprobs`; no mode gives logits"},
    {works, "--speculative-config,-sc= --spec-method= --spec-model= --spec-tokens=",
     "the methods are `ngram`, `draft_model` and `mtp`, and none changes an answer"},
    {works, "--enable-lora --lora-modules... --max-loras= --max-lora-rank=",
     "`--max-loras` is 8 unless given"},
    {works, "--enable-sleep-mode", "an engine can sleep without it too"},
    {works, "--enable-return-routed-experts", "a stream has them too, in a choice's last chunk"},
    {works, "--host=", "the default is 127.0.0.1"},
    {works, "--seed=", "without it, a request that has no seed gets a random one"},
    {works, "--shutdown-timeout=", "without it, a drain waits for every open request"},
    {works, "--chat-template=", "it names a file"},
    {works, "--tool-call-parser= --reasoning-parser=",
     "without them, the formats are found from the chat template"},
    {works, "--quantization,-q=", "a checkpoint's own format is found from its config"},
    {works, "--kv-offloading-size=", "evicted blocks wait in each rank's host memory"},
    {works, "--kv-transfer-config=",
     "`NixlConnector` transfers over HTTP, and a decode server must name its `peers`"},
    {works, "--block-size=1|8", "a multiple of 16"},
    {works, "--load-format=hf|mistral|fastsafetensors|instanttensor|runai_streamer",
     "the weights come from Hugging Face's safetensors files, or are `dummy`"},

    {ignored,
     "--enable-auto-tool-choice --enable-prompt-tokens-details --enable-request-id-headers "
     "--enable-server-load-tracking --enable-tokenizer-info-endpoint --enable-chunked-prefill "
     "--async-scheduling --language-model-only --kv-cache-metrics --enable-mfu-metrics",
     "Lockstep always does this"},
    {ignored,
     "--trust-remote-code --code-revision= --model-impl= --allow-deprecated-quantization "
     "--fail-on-environ-validation",
     "no code of a model's is run"},
    {ignored,
     "--compilation-config,-cc= --optimization-level,-O= --performance-mode= --kernel-config= "
     "--attention-config,-ac= --attention-backend= --moe-backend= --linear-backend= "
     "--sparse-indexer-topk-backend= --gdn-prefill-backend= --kda-prefill-backend= "
     "--kda-decode-backend= --enable-flashinfer-autotune --monokernel --ir-op-priority= "
     "--disable-cascade-attn --cudagraph-capture-sizes... --cuda-graph-sizes... "
     "--max-cudagraph-capture-size= --max-seq-len-to-capture= --use-fp64-gumbel "
     "--guided-decoding-backend= --additional-config= --engram-config=",
     "Lockstep has its own kernels, graphs and sampler"},
    {ignored,
     "--enable-expert-parallel,-ep --all2all-backend= --enable-eplb --eplb-config= "
     "--expert-placement-strategy= --enable-ep-weight-filter --enable-dbo --ubatch-size= "
     "--dbo-schedule= --dbo-decode-token-threshold= --dbo-prefill-token-threshold= --enable-hc-sp "
     "--enable-batch-sharded-sampling --decode-context-parallel-size,-dcp= --dcp-comm-backend= "
     "--dcp-q-replicate --dcp-kv-cache-interleave-size= --cp-kv-cache-interleave-size= "
     "--disable-custom-all-reduce --enable-shm-tensor-arena --distributed-executor-backend= "
     "--ray-workers-use-nsight --numa-bind --numa-bind-nodes... --numa-bind-cpus... "
     "--api-server-count,-asc= --renderer-num-workers=",
     "Lockstep deals heads and experts out to the ranks itself"},
    {ignored, "--headless --headless-client-handshake-address=", "Only node 0 ever serves"},
    {ignored,
     "--cpu-distributed-timeout-seconds= --all2all-timeout-seconds= "
     "--watchdog-config=",
     "`--step-timeout` bounds a rank's silence"},
    {ignored,
     "--max-num-scheduled-tokens= --max-num-active-seqs= --long-prefill-token-threshold= "
     "--long-prefill-token-threshold-adaptive --max-num-partial-prefills= "
     "--max-long-partial-prefills= --num-scheduler-steps= --scheduler-reserve-full-isl "
     "--watermark= --prefill-schedule-interval= --stream-interval= --swap-space= "
     "--disable-hybrid-kv-cache-manager --prefix-caching-hash-algo= "
     "--prefix-cache-retention-interval= --prefix-match-unit= --kv-sharing-fast-prefill "
     "--swa-bounded-replay --enable-cumem-allocator --enable-extensible-kv-cache "
     "--async-scheduling-depth= --cache-aware-admission-window= --cache-aware-admission-threshold= "
     "--enable-prefill-hold --prefill-hold-max-wait= --prefill-hold-ttft-weight= "
     "--pp-microbatch-min-tokens= --max-async-kv-loads-per-step= --max-num-inflight-kv-loads=",
     "Lockstep has its own scheduler and cache"},
    {ignored,
     "--max-cpu-loras= --fully-sharded-loras --specialize-active-lora --lora-split-k-reduction=",
     "every adapter that is loaded stays in host memory, and Lockstep has its own kernels"},
    {ignored,
     "--mamba-backend= --mamba-prefill-backend= --mamba-ssu-algorithm= --mamba-cache-dtype= "
     "--mamba-ssm-cache-dtype= --mamba-block-size= --mamba-cache-mode= "
     "--enable-mamba-cache-stochastic-rounding --mamba-cache-philox-rounds= "
     "--enable-mamba-shared-prefix-checkpoint --use-replayssm --replayssm-buffer-len=",
     "recurrent states are float32, and cached as snapshots"},
    {ignored,
     "--safetensors-load-strategy= --safetensors-prefetch-num-threads= "
     "--safetensors-prefetch-block-size= --model-loader-extra-config= --ignore-patterns... "
     "--use-tqdm-on-load --pt-load-map-location= --max-parallel-loading-workers= --cpu-offload-gb= "
     "--cpu-offload-params... --offload-backend= --offload-group-size= --offload-num-in-group= "
     "--offload-prefetch-step= --offload-params... --shuffle-safetensors-files "
     "--release-weight-page-cache --model-share-config=",
     "each rank reads its own share of the weights, which must fit on its device"},
    {ignored,
     "--limit-mm-per-prompt= --allowed-local-media-path= --allowed-media-domains... "
     "--media-io-kwargs= --mm-processor-kwargs= --mm-processor-cache-gb= "
     "--mm-processor-cache-type= --disable-mm-preprocessor-cache --mm-processor-device= "
     "--mm-hasher-algorithm= --mm-shm-cache-max-object-size-mb= --mm-encoder-tp-mode= "
     "--mm-encoder-attn-backend= --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path= "
     "--mm-encoder-fp8-scale-save-path= --mm-encoder-fp8-scale-save-margin= "
     "--mm-encoder-fp8-scale-save-every-wrap --mm-shm-cache-buffer-name= --mm-tensor-refs-config= "
     "--encoder-cache-size= --mm-tensor-ipc= --mm-ipc-gpu-memory-gb= --mm-device-do-normalize "
     "--interleave-mm-strings --skip-mm-profiling --disable-chunked-mm-input --video-pruning-rate= "
     "--video-pruning-method= --enable-mm-embeds --enable-prompt-embeds --trust-request-mm-kwargs "
     "--trust-request-chat-template",
     "a request with media, embeddings or its own template gets a 400"},
    {ignored,
     "--disable-log-requests --enable-log-requests --enable-log-outputs --enable-log-deltas "
     "--max-log-len= --log-error-stack --disable-log-stats --aggregate-engine-logging "
     "--logging-config= --log-config-file= --uvicorn-log-level= --disable-uvicorn-access-log "
     "--disable-access-log-for-endpoints= --enable-logging-iteration-details",
     "`--log-level` sets how much is logged, and prompts never are"},
    {ignored,
     "--otlp-traces-endpoint= --collect-detailed-traces... --profiler-config= "
     "--enable-layerwise-nvtx-tracing --jit-monitor-mode= --jit-monitor-verbose "
     "--cudagraph-metrics --kv-cache-metrics-sample= --custom-histogram-buckets= "
     "--show-hidden-metrics-for-version=",
     "there are no traces, and the metrics are fixed"},
    {ignored,
     "--disable-fastapi-docs --enable-offline-docs --disable-frontend-multiprocessing "
     "--h11-max-incomplete-event-size= --h11-max-header-count= --enable-flash-late-interaction "
     "--endpoint-plugin-stop-timeout=",
     "Lockstep has its own HTTP server"},

    {refused, "--prefill-context-parallel-size,-pcp=1",
     "only tensor and pipeline parallelism are implemented; give the ranks to -tp and -pp"},
    {refused,
     "--data-parallel-size-local,-dpl=1 --data-parallel-rank,-dpn= "
     "--data-parallel-start-rank,-dpr= --data-parallel-address,-dpa= "
     "--data-parallel-rpc-port,-dpp= --data-parallel-backend,-dpb= --data-parallel-hybrid-lb,-dph "
     "--data-parallel-external-lb,-dpe --data-parallel-multi-port-external-lb,-dpm "
     "--data-parallel-supervisor-port= --dp-supervisor-probe-interval-s= "
     "--dp-supervisor-probe-timeout-s= --dp-supervisor-probe-failure-threshold= "
     "--dp-sync-interval= --data-parallel-coordinator-startup-timeout-seconds= "
     "--disable-nccl-for-dp-synchronization --enable-elastic-ep --elastic-ep-max-dp-size= "
     "--enable-fault-tolerance --fault-tolerance-config=",
     "replicas on one host need only -dp; for more, start a job for each behind `lockstep route`"},
    {refused, "--per-request-spec-decode-metrics=none", "only the totals are counted, in /metrics"},
    {refused,
     "--lora-dtype=auto --lora-target-modules... --default-mm-loras= "
     "--enable-tower-connector-lora --enable-mixed-moe-lora-format --enable-moe-shared-loras "
     "--max-lora-cls-labels= --max-expert-lora-rank= --enable-lora-embedding-modules",
     "an adapter changes only attention and dense MLPs, in the type of the weights; leave it out"},
    {refused,
     "--ec-transfer-config= --ec-manager-config= --ec-events-config= --enable-prompt-token-ids "
     "--enable-scale-out --tokens-only",
     "there is no such service; leave it out"},
    {refused,
     "--sleep-mode-backend= --sleep-mode-offload-cudagraph "
     "--sleep-preserve-parameter-names... --enable-nccl-comm-suspend "
     "--checkpoint-prepare-on-startup --weight-transfer-config= "
     "--return-sampling-mask --enable-trace-replay "
     "--aux-output-config=",
     "it is not among the controls that trainers have here; leave it out"},
    {refused,
     "--runner=auto|generate --task=auto|generate --convert=auto|none --pooler-config= --omni "
     "--diffusion-config,-dc= --mm-encoder-only",
     "Lockstep only generates text"},
    {refused,
     "--tokenizer-mode=auto|hf|slow|mistral|deepseek_v32|deepseek_v4 "
     "--config-format=auto|hf|mistral --chat-template-content-format=auto|string",
     "the config, tokenizer and chat template come from Hugging Face's files, and a message's "
     "parts are joined"},
    {refused, "--hf-config-path= --rope-scaling= --rope-theta= --disable-sliding-window",
     "change the config with --hf-overrides"},
    {refused, "--quantization-config= --kv-cache-dtype-skip-layers... --calculate-kv-scales",
     "use a checkpoint that was quantised in that way"},
    {refused,
     "--logits-processors... --reasoning-parser-plugin= --tool-parser-plugin= "
     "--tool-call-parser-plugin= --io-processor-plugin= --model-class-overrides= --scheduler-cls= "
     "--worker-cls=auto --worker-extension-cls= --middleware= --tool-server=",
     "Lockstep runs no plug-ins or tools; leave it out"},
    {refused,
     R"(--structured-outputs-config={"backend":"auto"}|{"backend":"xgrammar"}|)"
     R"({"backend":"guidance"}|{"backend":"outlines"} --reasoning-config=)",
     "constraints have no settings; name the reasoning's format with --reasoning-parser"},
    {refused,
     "--enable-force-include-usage --return-tokens-as-token-ids "
     "--exclude-tools-when-tool-choice-none --tool-strict-level=auto --reasoning-effort-map= "
     "--anthropic-disabled-thinking-effort=auto --masked-token-ids...",
     "have each request say what it wants"},
    {refused,
     "--response-role=assistant --max-logprobs=20 --max-tokenize-tokens= "
     "--enable-per-request-metrics --fingerprint-mode=none --fingerprint-value= "
     "--sse-keep-alive-interval=0 --watermark-config= --cohere-is-reasoning-model --cohere-format=",
     "replies have no such setting; leave it out"},
    {refused,
     "--uds= --root-path= --grpc --grpc-port= --enable-ssl-refresh --allow-credentials "
     R"(--allowed-methods=*|["*"] --allowed-headers=*|["*"])",
     "put a proxy in front of the server for this"},
    {refused, "--max-num-queued-reqs= --max-num-queued-tokens=",
     "use --max-queued-requests, which counts those that wait"},
    {refused, "--kv-offloading-backend=native",
     "only host memory holds evicted blocks; use native"},
    {refused, "--device-ids...", "name the GPUs as in --device cuda:2,3"},
    {refused, "--hf-token=", "set HF_TOKEN, which keeps the token out of the process list"},
});

/// Removes the text up to a separator, and returns it.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view part = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(part.size() + 1, text.size()));
  return part;
}

VllmFlag read_flag(std::string_view spelling, const Row& row) {
  VllmFlag flag{.treatment = row.treatment, .note = row.note};
  if (spelling.ends_with("...")) {
    flag.takes = Takes::several;
    spelling.remove_suffix(3);
  } else if (spelling.find('=') != std::string_view::npos) {
    flag.takes = Takes::one;
  }
  flag.short_name = take_until(spelling, '=');
  flag.name = take_until(flag.short_name, ',');
  while (!spelling.empty()) flag.harmless.push_back(take_until(spelling, '|'));
  return flag;
}

std::vector<VllmFlag> read_rows() {
  std::vector<VllmFlag> flags;
  for (const Row& row : kRows) {
    for (std::string_view rest = row.flags; !rest.empty();) {
      flags.push_back(read_flag(take_until(rest, ' '), row));
    }
  }
  return flags;
}

}  // namespace

std::span<const VllmFlag> vllm_flags() {
  static const std::vector<VllmFlag> flags = read_rows();
  return flags;
}

const VllmFlag* find_vllm_flag(std::string_view name) {
  for (const VllmFlag& flag : vllm_flags()) {
    if (flag.name == name || flag.short_name == name) return &flag;
  }
  return nullptr;
}

std::optional<std::string> complete_vllm_flag(std::string_view start) {
  const auto starts = [&](const VllmFlag& flag) { return flag.name.starts_with(start); };
  if (std::ranges::count_if(vllm_flags(), starts) != 1) return std::nullopt;
  return std::string(std::ranges::find_if(vllm_flags(), starts)->name);
}

}  // namespace lockstep::cli
