#include "harness/sandbox/watcher.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/mman.h>

#include <chrono>
#include <csignal>

#include "harness/sandbox/journal.h"
#include "harness/sandbox/open_files.h"
#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

// A process that a debugger has stopped never answers.
constexpr std::chrono::seconds longest_wait{20};
// Shells choose low descriptors by number.
constexpr int high_descriptor = 500;

void (*on_copy)() = nullptr;
int counter_file = -1;
unsigned* copy_count = nullptr;
unsigned caught_up_with = 0;

std::string counter_path() { return current_settings()->memory + "/copy_count"; }

unsigned* map_counter(int file) {
  if (error_of(SYS_ftruncate, file, sizeof(unsigned)) != 0) return nullptr;
  void* memory = map(nullptr, sizeof(unsigned), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return memory == MAP_FAILED ? nullptr : static_cast<unsigned*>(memory);
}

struct flock byte_range(short type, off_t start, off_t size) {
  struct flock range{};
  range.l_type = type;
  range.l_start = start;
  range.l_len = size;
  return range;
}

/// Opens the file again if the program has closed all its descriptors, as daemons do.
void open_counter_file() {
  struct stat held{};
  struct stat wanted{};
  if (status_of("", held, counter_file) == 0 && status_of(counter_path(), wanted) == 0 &&
      is_same_file(held, wanted)) {
    return;
  }
  const OpenFile file(counter_path(), O_RDWR | O_CREAT);
  counter_file =
      static_cast<int>(kernel_call(SYS_fcntl, file.get(), F_DUPFD_CLOEXEC, high_descriptor));
  if (counter_file < 0)
    counter_file = static_cast<int>(kernel_call(SYS_fcntl, file.get(), F_DUPFD_CLOEXEC, 0));
}

void set_lock(short type, off_t start, off_t size) {
  const struct flock range = byte_range(type, start, size);
  kernel_call(SYS_fcntl, counter_file, F_SETLK, &range);
}

void follow_counter() {
  const unsigned count = __atomic_load_n(copy_count, __ATOMIC_SEQ_CST);
  if (count == caught_up_with) return;
  on_copy();
  open_counter_file();
  set_lock(F_RDLCK, count, 1);
  set_lock(F_UNLCK, 0, count);
  caught_up_with = count;
}

[[noreturn]] void* watch(void*) {
  while (true) {
    follow_counter();
    kernel_call(SYS_futex, copy_count, FUTEX_WAIT, caught_up_with, nullptr);
  }
}

void start_watching() {
  open_counter_file();
  set_lock(F_RDLCK, caught_up_with, 1);
  // The child of a fork may have missed a copy, which it has to see before it goes on.
  follow_counter();
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  if (pthread_create(&thread, nullptr, watch, nullptr) == 0) {
    pthread_detach(thread);
  } else {
    set_lock(F_UNLCK, 0, 0);
    record("stale_reader");
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void wake_and_wait(int file, unsigned* counter) {
  const unsigned count = __atomic_add_fetch(counter, 1, __ATOMIC_SEQ_CST);
  kernel_call(SYS_futex, counter, FUTEX_WAKE, INT_MAX);
  const auto deadline = std::chrono::steady_clock::now() + longest_wait;
  while (std::chrono::steady_clock::now() < deadline) {
    struct flock behind = byte_range(F_WRLCK, 0, count);
    if (error_of(SYS_fcntl, file, F_GETLK, &behind) != 0 || behind.l_type == F_UNLCK) return;
    pause_briefly();
  }
  record("stale_reader");
}

}  // namespace

void watch_for_copies(void (*catch_up)()) {
  const SwapLock lock;
  if (copy_count != nullptr) return;
  on_copy = catch_up;
  open_counter_file();
  copy_count = map_counter(counter_file);
  if (copy_count == nullptr) return record("stale_reader");
  start_watching();
  pthread_atfork(nullptr, nullptr, start_watching);
}

void wake_watchers() {
  // Closing a second descriptor of the file would cost this process its lock.
  if (copy_count != nullptr) return wake_and_wait(counter_file, copy_count);
  const OpenFile file(counter_path(), O_RDWR);
  if (unsigned* counter = map_counter(file.get())) {
    wake_and_wait(file.get(), counter);
    kernel_call(SYS_munmap, counter, sizeof(unsigned));
  }
}

}  // namespace amp_regress::sandbox
