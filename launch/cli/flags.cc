#include "launch/cli/flags.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <map>
#include <span>

#include "core/fail.h"
#include "core/utf8_bytes.h"
#include "launch/cli/arguments.h"
#include "launch/cli/commands.h"
#include "launch/cli/shared_flags.h"
#include "launch/server/kv_transfer_config.h"

namespace lockstep::cli {
namespace {

std::vector<CLI::Option*> add_conversation_flags(const Flags& flags, ChatOptions& options) {
  return {flags.value("--system-prompt TEXT", options.system_prompt, "The first message of a chat"),
          flags.value("--chat-template-kwargs JSON", options.template_variables,
                      "More variables for the chat template")};
}

/// CLI11's help, less its notes on how flags are wired.
class HelpFormatter : public CLI::Formatter {
 public:
  HelpFormatter() {
    column_width(34);
    label("SUBCOMMAND", "COMMAND");
  }

  std::string make_option_name(const CLI::Option* option, bool positional) const override {
    const std::string name = Formatter::make_option_name(option, positional);
    return name.substr(0, name.find('{'));
  }

  std::string make_option_opts(const CLI::Option* option) const override {
    return option->get_type_size() == 0 ? "" : " " + option->get_type_name();
  }
};

std::optional<Takes> what_follows(const CLI::App* command, const std::string& flag) {
  const CLI::Option* option = command->get_option_no_throw(flag);
  if (!option) return std::nullopt;
  if (option->get_items_expected_min() == 0) return Takes::nothing;
  if (option->get_multi_option_policy() != CLI::MultiOptionPolicy::TakeAll) return Takes::one;
  return option->get_allow_extra_args() ? Takes::several : Takes::one_each_time;
}

void add_load_flags(CLI::App& command, load::LoadOptions& load) {
  const Flags flags(command, "Load on a server (MODEL is then its name there, and optional)");
  CLI::Option* url = flags.value("--url URL", load.url, "Any OpenAI-compatible server");
  for (CLI::Option* option :
       {flags.count("--num-prompts N", load.num_prompts, "Requests to send [100]"),
        flags.value("--request-rate R", load.request_rate, "Arrivals a second [all at once]"),
        flags.count("--max-concurrency N", load.max_concurrency, "Requests open at once [any]"),
        flags.value("--request-timeout SECONDS", load.request_timeout, "Longer ones fail [3600]"),
        flags.value("--api-key KEY", load.api_key, "The server's key")}) {
    option->needs(url);
  }
}

void add_server_flags(CLI::App& command, ServeOptions& serve) {
  const Flags flags(command);
  flags.value("--host ADDRESS", serve.host, "0.0.0.0 lets other machines in [127.0.0.1]");
  flags.value("--port N", serve.port, "0 takes a free one [8000]");
  flags.value("--api-key KEY", serve.api_keys, "One or more; or set LOCKSTEP_API_KEY")->take_all();
  flags.value("--admin-key KEY", serve.admin_key,
              "Opens the routes that change what is served; or set LOCKSTEP_ADMIN_KEY");
  flags
      .value("--allowed-origins ORIGIN", serve.allowed_origins, "Web pages that may call it [none]")
      ->take_all()
      ->allow_extra_args(false);
  flags.count("--max-connections N", serve.max_connections, "More are refused [8192]");
  flags.count("--max-total-body-bytes SIZE", serve.max_total_body_bytes,
              "Of all open requests; more are refused [1G]");
  flags.count("--max-total-reply-bytes SIZE", serve.max_total_reply_bytes,
              "Held for all open requests; more are refused [1G]");
  flags.count("--max-stored-response-bytes SIZE", serve.max_stored_response_bytes,
              "Kept for previous_response_id [256M]");
  flags.value("--idle-timeout SECONDS", serve.idle_seconds, "Ends a silent connection [75]")
      ->check(CLI::Range(0.001, 1e9).description(""));
  flags.value("--shutdown-timeout SECONDS", serve.shutdown_seconds, "The longest drain [any]")
      ->check(CLI::Range(0.0, 1e9).description(""));

  const Flags tls(command, "TLS (the files are PEM)");
  tls.value("--ssl-certfile FILE", serve.tls.certfile, "The certificate, and then its issuers'");
  tls.value("--ssl-keyfile FILE", serve.tls.keyfile, "Its key [in the same file]");
  tls.value("--ssl-ca-certs FILE", serve.tls.ca_certs, "Who may sign a client's certificate");
  tls.value("--ssl-cert-reqs N", serve.tls.cert_reqs, "A client's is 1 optional, 2 required [0]");
  tls.value("--ssl-ciphers LIST", serve.tls.ciphers, "For TLS 1.2, in OpenSSL's notation");
}

void add_front_flags(const Flags& flags, front::FrontOptions& front) {
  flags
      .value("--max-resumptions N", front.max_resumptions,
             "Of a request, with no new token in between [3]")
      ->check(CLI::Range(0, INT_MAX - 1).description(""));
  flags
      .value("--max-replica-wait SECONDS", front.wait_seconds,
             "How long a request waits while none is up [60]")
      ->check(CLI::Range(0.0, 1e9).description(""));
  flags
      .value("--health-check-timeout-secs N", front.probe_seconds,
             "A replica that is silent for so long hangs [5]")
      ->check(CLI::Range(0.001, 1e6).description(""));
}

void add_node_flags(CLI::App& command, NodeFlags& nodes) {
  const Flags flags(command, "Several hosts without MPI (set LOCKSTEP_JOB_TOKEN on each)");
  flags.value("--nnodes N", nodes.nnodes, "Hosts that run this; -tp and -pp count all ranks [1]");
  flags.value("--node-rank R", nodes.node_rank, "This one's number; 0 serves and prints [0]");
  flags.value("--master-addr HOST", nodes.master_addr, "Node 0's address [127.0.0.1]");
  flags.value("--master-port N", nodes.master_port, "Where the nodes meet [29501]");
  flags
      .value("--distributed-timeout-seconds N", nodes.timeout, "The wait for the other nodes [600]")
      ->check(CLI::Range(0.001, 1e9).description(""));
}

class CommandLine {
 public:
  CommandLine(Session& session, std::string first_word)
      : session_(session), first_word_(std::move(first_word)) {
    app_.formatter(std::make_shared<HelpFormatter>());
    app_.option_defaults()->take_last();
    app_.set_version_flag("--version", "lockstep " LOCKSTEP_VERSION);
    app_.require_subcommand(0, 1);
    engine_.max_queued_requests = 4096;
    add_generate();
    add_chat();
    add_batch();
    add_serve();
    add_route();
    add_bench();
    add_plan();
    add_doctor();
    for (const auto& [name, action] : commands_) {
      if (name != "route") add_node_flags(*app_.get_subcommand(name), nodes_);
    }
    app_.footer(
        "Run `lockstep COMMAND --help` for its flags. For several ranks, add -tp N, or use\n"
        "  mpirun -np N --bind-to none lockstep COMMAND ...");
  }

  void run(std::vector<std::string> arguments) {
    const std::string name = arguments.empty() ? "" : arguments.front();
    const auto command = commands_.find(name);
    front_.arguments = arguments;
    std::vector<std::string> ignored;
    if (command != commands_.end()) {
      ignored = respell(*app_.get_subcommand(name), arguments);
    } else if (!name.starts_with('-')) {
      reject_command(name);
    }
    std::ranges::reverse(arguments);
    try {
      app_.parse(arguments);
    } catch (const CLI::CallForVersion&) {
      if (session_.leads()) print(app_.version() + "\n");
      return;
    } catch (const CLI::Success&) {
      if (session_.leads()) print(app_.help());
      return;
    } catch (const CLI::ParseError& error) {
      reject("{}; see `lockstep {}--help`", error.what(),
             command == commands_.end() ? "" : name + " ");
    }
    if (command == commands_.end()) reject_command(name);
    take_place(name);
    if (!ignored.empty() && session_.leads()) {
      session_.log().info("ignoring what only tunes vLLM: {}", fmt::join(ignored, ", "));
    }
    command->second();
  }

 private:
  [[noreturn]] void reject_command(const std::string& name) const {
    std::string names;
    for (const auto& command : commands_) names += (names.empty() ? "" : ", ") + command.first;
    reject("{}; use one of {}, or see `lockstep --help`",
           name.empty() ? "no command was given" : "there is no command '" + name + "'", names);
  }

  void take_place(const std::string& command) {
    if (command == "plan") {
      const int stages = std::max(engine_.pipeline_parallel_size, 1);
      if (nodes_.nnodes > 1 && engine_.tensor_parallel_size == 0)
        engine_.tensor_parallel_size = (*nodes_.nnodes - 1) / stages + 1;
      return;
    }
    const bool is_one_process = command == "route" || !load_.url.empty();
    if (is_one_process && nodes_.nnodes > 1)
      reject("bench --url is one process; leave out --nnodes");
    if (is_one_process) return;
    if (command != "doctor") engine();
    std::optional<Place> place = find_place(nodes_, engine_);
    if (place && front_.replicas > 1) {
      reject(
          "--data-parallel-size starts its replicas on one host; across nodes, start a job for "
          "each "
          "behind `lockstep route`");
    }
    session_.take_place(std::move(place), front_.arguments);
  }

  /// Puts the words after the command's name as CLI11 can parse them. Returns what it left out.
  std::vector<std::string> respell(const CLI::App& command, std::vector<std::string>& words) {
    Arguments arguments({words.begin() + 1, words.end()}, std::bind_front(what_follows, &command));
    if (const std::optional<std::string> file = arguments.config_file()) {
      std::vector<ConfigEntry> entries;
      session_.prepare_on_each_rank([&] { entries = read_config_file(*file); });
      arguments.add_defaults(entries, *file);
    }
    std::vector<std::string> ignored = arguments.screen();
    words = arguments.words();
    words.insert(words.begin(), command.get_name());
    return ignored;
  }

  CLI::App& add_command(const std::string& name, const std::string& help,
                        std::function<void()> action) {
    commands_[name] = std::move(action);
    CLI::App& command = *app_.add_subcommand(name, help)->group("Commands");
    Flags(command).call<std::string>(
        "--log-level LEVEL", [this](const std::string& level) { set_log_level(level); },
        "debug, info, warning or error [info]");
    return command;
  }

  /// They are many, and each takes CLI11 a while, so a command that cannot be run does without.
  void add_engine(CLI::App& command) {
    if (command.get_name() == first_word_ || first_word_.starts_with('-')) {
      add_engine_flags(command, engine_);
    }
  }

  void set_log_level(const std::string& name) {
    const std::map<std::string, LogLevel> levels = {{"debug", LogLevel::debug},
                                                    {"info", LogLevel::info},
                                                    {"warning", LogLevel::warning},
                                                    {"error", LogLevel::error}};
    const auto level = levels.find(utf8::lower_ascii(name));
    if (level == levels.end()) {
      reject("--log-level is '{}', but must be debug, info, warning or error", name);
    }
    session_.console().set_level(level->second);
  }

  /// The engine's options, for a command that cannot do without a model.
  const EngineOptions& engine() const {
    if (engine_.model.empty()) {
      reject(
          "MODEL is required: give a Hugging Face folder, or a hub name such as "
          "HuggingFaceTB/SmolLM2-135M-Instruct");
    }
    return engine_;
  }

  void add_generate() {
    CLI::App& command = add_command("generate", "Stream the completion of one prompt",
                                    [this] { generate(session_, engine(), generate_); });
    const Flags flags(command);
    CLI::Option* prompt = flags.value("-p,--prompt TEXT", generate_.prompt, "What to go on from");
    flags.value("--prompt-file FILE", generate_.prompt_file, "Read it from a file, or - for stdin")
        ->excludes(prompt);
    CLI::Option* chat = flags.toggle("--chat", generate_.chat, "Apply the chat template");
    for (CLI::Option* option : add_conversation_flags(flags, generate_)) option->needs(chat);

    add_sampling_flags(command, generate_.sampling,
                       std::to_string(GenerateOptions::kDefaultMaxTokens));
    add_choice_flags(command, generate_.sampling);
    add_engine(command);
  }

  void add_chat() {
    CLI::App& command = add_command("chat", "Hold a conversation in the terminal",
                                    [this] { chat(session_, engine(), chat_); });
    add_conversation_flags(Flags(command), chat_);
    add_sampling_flags(command, chat_.sampling, "the rest of the context");
    add_engine(command);
    command.footer("Each line is a turn. /clear starts afresh, and /exit or Ctrl-D leaves.");
  }

  void add_batch() {
    CLI::App& command = add_command("batch", "Run a file of OpenAI requests, or resume one",
                                    [this] { batch(session_, engine(), batch_); });
    const Flags flags(command);
    flags.value("-i,--input-file FILE", batch_.input, "One request a line, or - for stdin")
        ->required();
    flags.value("-o,--output-file FILE", batch_.output, "One result a line, or - for stdout")
        ->required();
    flags.toggle("--enable-metrics", batch_.enable_metrics, "Serve /metrics and /dashboard");
    flags.value("--host ADDRESS", batch_.host, "Where to serve them [127.0.0.1]");
    flags.value("--port N", batch_.port, "0 takes a free one [8000]");
    add_seed_flag(command, engine_);
    add_parser_flags(command, batch_.parsers);
    add_engine(command);
    command.footer("Run again with the same output file, it keeps what is finished.");
  }

  void add_serve() {
    CLI::App& command = add_command("serve", "Serve the OpenAI routes and metrics",
                                    [this] { serve(session_, engine(), serve_, front_); });
    add_server_flags(command, serve_);
    Flags(command).call<std::string>(
        "--kv-transfer-config JSON",
        [this](const std::string& json) {
          serve_.kv_transfer = std::make_shared<KvTransferConfig>(parse_kv_transfer_config(json));
        },
        "Its role in split prefill and decode, and its peers");
    const Flags replicas(command, "Replicas");
    replicas.count("--data-parallel-size N", front_.replicas,
                   "Or -dp N. Copies of the model, behind this one port [1]");
    add_front_flags(replicas, front_);
    add_seed_flag(command, engine_);
    add_parser_flags(command, serve_.parsers);
    add_engine(command);
  }

  void add_route() {
    CLI::App& command = add_command("route", "Serve from replicas that something else has started",
                                    [this] { route(session_, engine_, serve_, front_); });
    const Flags flags(command, "Replicas");
    flags.value("--worker-urls URL...", front_.worker_urls, "Each is a `lockstep serve`")
        ->take_all()
        ->required();
    add_front_flags(flags, front_);
    add_server_flags(command, serve_);
    add_seed_flag(command, engine_);
    Flags(command).value("--metrics-prefix TEXT", engine_.metrics_prefix,
                         "Of the front's own metrics [lockstep_]");
  }

  void run_bench(const CLI::App& command) {
    if (command.count("--url") == 0) return bench(session_, engine(), bench_);
    for (const CLI::Option* option : local_bench_flags_) {
      if (option->count() == 0) continue;
      reject("{} has no effect on the server at --url; leave it out", option->get_name());
    }
    load_.model = engine_.served_model_name.empty() ? engine_.model : engine_.served_model_name;
    bench_url(session_, load_, bench_);
  }

  void add_bench() {
    CLI::App& command = add_command("bench", "Measure a model's speed, or load a server",
                                    [this] { run_bench(*app_.get_subcommand("bench")); });
    const Flags flags(command);
    flags.count("--input-len N", bench_.input_len, "Tokens in each random prompt [512]");
    flags.count("--output-len N", bench_.output_len, "Tokens in each answer [64]");
    flags.value("--seed N", bench_.seed, "Chooses the prompts");
    flags.toggle("--json", bench_.json, "Print one JSON object");
    add_load_flags(command, load_);

    // The rest shape the engine in this process, and would do nothing to a server's.
    const size_t shared = command.get_options().size();
    flags.count("--batch-size N", bench_.batch_size, "Prompts at once [1]");
    flags.count("--num-iters N", bench_.num_iters, "Report the median of N runs [1]");
    add_engine(command);
    const std::vector<CLI::Option*> options = command.get_options();
    for (CLI::Option* option : std::span(options).subspan(shared)) {
      const bool harmless = option->check_lname("model") ||
                            option->check_lname("served-model-name") ||
                            option->check_lname("config");
      if (!harmless) local_bench_flags_.push_back(option);
    }
  }

  void add_plan() {
    CLI::App& command = add_command("plan", "Show each rank's share, from the config alone",
                                    [this] { plan(session_, engine(), plan_); });
    Flags(command).toggle("--json", plan_.json, "Print one JSON object");
    const Flags layout(command, "Choosing a layout");
    CLI::Option* size = layout.count("--gpu-size SIZE", plan_.gpu_memory,
                                     "Suggest -pp and -tp for GPUs of this size, such as 80G");
    layout.count("--hosts N", plan_.hosts, "The hosts that there are [1]")->needs(size);
    layout.count("--gpus-per-host N", plan_.gpus_per_host, "The GPUs in each [8]")->needs(size);
    add_engine(command);
  }

  void add_doctor() {
    CLI::App& command = add_command("doctor", "List the devices, and check kernels and collectives",
                                    [this] { doctor(session_, engine_, doctor_); });
    Flags(command).toggle("--json", doctor_.json, "Print one JSON object");
    add_rank_flags(command, engine_);
  }

  Session& session_;
  std::string first_word_;
  CLI::App app_{"Decodes language models on any number of ranks.", "lockstep"};
  std::map<std::string, std::function<void()>> commands_;
  EngineOptions engine_;
  NodeFlags nodes_;
  GenerateOptions generate_;
  ChatOptions chat_;
  BatchOptions batch_;
  ServeOptions serve_;
  front::FrontOptions front_;
  BenchOptions bench_;
  load::LoadOptions load_;
  std::vector<const CLI::Option*> local_bench_flags_;
  PlanOptions plan_;
  DoctorOptions doctor_;
};

}  // namespace

void run_command_line(Session& session, std::vector<std::string> arguments) {
  CommandLine command_line(session, arguments.empty() ? "" : arguments.front());
  command_line.run(std::move(arguments));
}

}  // namespace lockstep::cli
