#pragma once

// SIGTERM, SIGINT and SIGUSR1 ask the server to stop. Launchers send them to every rank.
// SIGUSR2 asks too, but never counts as a second signal: a wrapper can send it without knowing
// whether the ranks got the signal that it got.
namespace lockstep {

/// For ranks other than 0, which must follow until rank 0 has drained.
void ignore_stop_signals();

/// Counts the signals from now on. The third ends the process, in case the engine is stuck.
void catch_stop_signals();
int stop_signals_caught();

}  // namespace lockstep
