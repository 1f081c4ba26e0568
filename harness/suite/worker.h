// A worker is this same program, started again with one thread and fixed CPU code paths. It reads
// one job a line from a socket, and answers with an empty line per step and then the result.
#pragma once

#include <string>
#include <vector>

namespace amp_regress {

inline constexpr int worker_socket = 3;

/// Call this first in main(). In a worker it serves jobs and never returns.
void serve_if_worker();

/// This process's environment variables, with those that a worker needs, as NAME=VALUE.
std::vector<std::string> worker_environment();

}  // namespace amp_regress
