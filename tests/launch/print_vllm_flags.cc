// Prints the table of vLLM's flags for vllm_flags.py: a flag on each line, with tabs between
// fields.

#include <array>
#include <iostream>

#include "launch/cli/vllm_flags.h"

int main() {
  using lockstep::cli::Takes;
  constexpr std::array kTreatments = {"works", "ignored", "refused"};
  for (const lockstep::cli::VllmFlag& flag : lockstep::cli::vllm_flags()) {
    std::cout << flag.name << '\t' << flag.short_name << '\t' << (flag.takes != Takes::nothing)
              << '\t' << kTreatments[static_cast<size_t>(flag.treatment)] << '\t' << flag.note;
    for (const std::string_view value : flag.harmless) std::cout << '\t' << value;
    std::cout << '\n';
  }
}
