#include "harness/sandbox/faults.h"

#include <ucontext.h>

#include <atomic>
#include <cerrno>
#include <csignal>

#include "harness/sandbox/hook.h"
#include "harness/sandbox/late_copies.h"

namespace amp_regress::sandbox {
namespace {

// This bit of x86's page fault code says that the access was a write.
constexpr greg_t fault_was_write = 2;

std::atomic<bool> catches_faults;
struct sigaction programs_action;
std::atomic<bool> catches_traps;

}  // namespace

HOOK(int, sigaction, int number, const struct sigaction* action, struct sigaction* previous) {
  if (number == SIGSYS && catches_traps) return NEXT(sigaction)(number, nullptr, previous);
  if (number != SIGSEGV || !catches_faults) return NEXT(sigaction)(number, action, previous);
  const struct sigaction before = programs_action;
  if (action != nullptr) programs_action = *action;
  if (previous != nullptr) *previous = before;
  return 0;
}

HOOK(sighandler_t, signal, int number, sighandler_t handler) {
  if (number == SIGSYS && catches_traps) return SIG_DFL;
  if (number != SIGSEGV || !catches_faults) return NEXT(signal)(number, handler);
  struct sigaction action{};
  action.sa_handler = handler;
  hook_sigaction(number, &action, &action);
  return action.sa_handler;
}

namespace {

void on_fault(int number, siginfo_t* info, void* context) {
  const int error = errno;
  const greg_t code = static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_ERR];
  const bool is_mended = info->si_code == SEGV_ACCERR && (code & fault_was_write) != 0 &&
                         copy_for_address(info->si_addr);
  errno = error;
  if (is_mended) return;
  const struct sigaction action = programs_action;
  if ((action.sa_flags & SA_RESETHAND) != 0) programs_action = {};
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
    NEXT(sigaction)(number, &action, nullptr);
    raise(number);
  } else if ((action.sa_flags & SA_SIGINFO) != 0) {
    action.sa_sigaction(number, info, context);
  } else {
    action.sa_handler(number);
  }
}

}  // namespace

void catch_traps(const struct sigaction& action) {
  NEXT(sigaction)(SIGSYS, &action, nullptr);
  catches_traps = true;
}

void catch_write_faults() {
  if (catches_faults) return;
  struct sigaction action{};
  action.sa_sigaction = on_fault;
  // A program's alternate stack may be too small for copying, so it is not used.
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  NEXT(sigaction)(SIGSEGV, &action, &programs_action);
  catches_faults = true;
}

}  // namespace amp_regress::sandbox
