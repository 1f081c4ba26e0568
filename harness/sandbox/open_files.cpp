#include "harness/sandbox/open_files.h"

#include <linux/kcmp.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/mman.h>

#include <atomic>

namespace amp_regress::sandbox {
namespace {

// The mark is a choice of signal for asynchronous input, which a regular file never sends.
constexpr int late_mark = 61;

std::atomic<bool> swap_lock_is_on;
std::atomic<long> swapping_thread;

std::string_view take_word(std::string_view& text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  return take_until(' ', text);
}

/// A lock's line reads like "lock:\t1: POSIX  ADVISORY  READ 359 fe:00:11691 0 EOF".
void lock_again(const Descriptor& descriptor) {
  for (std::string_view lines = descriptor.info; !lines.empty();) {
    std::string_view line = take_until('\n', lines);
    std::array<std::string_view, 8> words;
    for (std::string_view& word : words) word = take_word(line);
    if (!words[0].starts_with("lock:")) continue;
    if (words[1] == "FLOCK") {
      kernel_call(SYS_flock, descriptor.number, (words[3] == "READ" ? LOCK_SH : LOCK_EX) | LOCK_NB);
      continue;
    }
    struct flock range{};
    range.l_type = F_RDLCK;
    range.l_start = static_cast<off_t>(number_in(words[6]));
    if (words[7] != "EOF")
      range.l_len = static_cast<off_t>(number_in(words[7])) - range.l_start + 1;
    kernel_call(SYS_fcntl, descriptor.number, words[1] == "POSIX" ? F_SETLK : F_OFD_SETLK, &range);
  }
}

void replace_descriptor(int number, int replacement) {
  const bool closes = (kernel_call(SYS_fcntl, number, F_GETFD) & FD_CLOEXEC) != 0;
  kernel_call(SYS_dup3, replacement, number, closes ? O_CLOEXEC : 0);
}

}  // namespace

SwapLock::SwapLock() {
  if (!swap_lock_is_on) return;
  const long thread = kernel_call(SYS_gettid);
  if (swapping_thread == thread) return;
  for (long nobody = 0; !swapping_thread.compare_exchange_strong(nobody, thread); nobody = 0) {
    pause_briefly();
  }
  is_outermost_ = true;
}

SwapLock::~SwapLock() {
  if (is_outermost_) swapping_thread = 0;
}

void SwapLock::switch_on() {
  if (!swap_lock_is_on.exchange(true))
    pthread_atfork(nullptr, nullptr, [] { swapping_thread = 0; });
}

bool SwapLock::is_on() { return swap_lock_is_on; }

void mark_as_late(int descriptor) { kernel_call(SYS_fcntl, descriptor, F_SETSIG, late_mark); }

bool is_late(int descriptor) {
  const int error = errno;
  const bool is_marked = kernel_call(SYS_fcntl, descriptor, F_GETSIG) == late_mark;
  errno = error;
  return is_marked;
}

std::vector<Descriptor> descriptors_larger_than(off_t size) {
  std::vector<std::string> names;
  list_folder("/proc/self/fd", names);
  std::vector<Descriptor> descriptors;
  for (const std::string& name : names) {
    Descriptor each;
    each.number = static_cast<int>(number_in(name.substr(1)));
    if (status_of("", each.file, each.number) != 0 || !S_ISREG(each.file.st_mode) ||
        each.file.st_size <= size ||
        (kernel_call(SYS_fcntl, each.number, F_GETFL) & (O_ACCMODE | O_PATH)) != O_RDONLY) {
      continue;
    }
    each.path = link_target(descriptor_link(each.number));
    each.info = contents_of("/proc/self/fdinfo" + name);
    descriptors.push_back(each);
  }
  return descriptors;
}

void reopen(const std::vector<Reopening>& reopenings) {
  const pid_t process = getpid();
  // Duplicates have to go on sharing one position, so the first of each family is replaced last.
  std::vector<bool> is_done(reopenings.size());
  for (std::size_t i = 0; i < reopenings.size(); ++i) {
    if (is_done[i]) continue;
    const int number = reopenings[i].descriptor.number;
    const auto flags = static_cast<int>(kernel_call(SYS_fcntl, number, F_GETFL));
    const OpenFile replacement(reopenings[i].target,
                               (flags & ~O_NOFOLLOW) | (is_late(number) ? O_RDWR : O_RDONLY));
    if (replacement.get() < 0) continue;
    kernel_call(SYS_lseek, replacement.get(), kernel_call(SYS_lseek, number, 0, SEEK_CUR),
                SEEK_SET);
    for (std::size_t j = i + 1; j < reopenings.size(); ++j) {
      const int other = reopenings[j].descriptor.number;
      if (is_done[j] || kernel_call(SYS_kcmp, process, process, KCMP_FILE, number, other) != 0)
        continue;
      replace_descriptor(other, replacement.get());
      is_done[j] = true;
    }
    replace_descriptor(number, replacement.get());
  }
  for (const Reopening& each : reopenings) lock_again(each.descriptor);
}

std::vector<Mapping> shared_mappings() {
  std::vector<Mapping> mappings;
  const std::string text = contents_of("/proc/self/maps");
  // A line reads like "7f00-7f80 r--s 00000000 fe:00 11691   /data/tokens.bin".
  for (std::string_view lines = text; !lines.empty();) {
    std::string_view line = take_until('\n', lines);
    Mapping mapping;
    mapping.start = number_in(take_until('-', line), 16);
    mapping.end = number_in(take_word(line), 16);
    const std::string_view access = take_word(line);
    mapping.offset = static_cast<off_t>(number_in(take_word(line), 16));
    const std::size_t slash = line.find('/');
    if (!access.ends_with('s') || slash == std::string_view::npos) continue;
    mapping.is_writable = access[1] == 'w';
    mapping.path = line.substr(slash);
    if (status_of(mapping.path, mapping.file) == 0) mappings.push_back(mapping);
  }
  return mappings;
}

void remap(const Mapping& mapping, const std::string& target, bool is_writable) {
  const OpenFile file(target, is_writable ? O_RDWR : O_RDONLY);
  if (file.get() < 0) return;
  kernel_call(SYS_mmap, mapping.start, mapping.end - mapping.start,
              PROT_READ | (is_writable ? PROT_WRITE : 0), MAP_SHARED | MAP_FIXED, file.get(),
              mapping.offset);
}

void* map(void* address, std::size_t size, int protection, int flags, int descriptor,
          off_t offset) {
  const long result = kernel_call(SYS_mmap, address, size, protection, flags, descriptor, offset);
  return reinterpret_cast<void*>(result);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace amp_regress::sandbox
