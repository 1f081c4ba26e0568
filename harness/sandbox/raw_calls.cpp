#include "harness/sandbox/raw_calls.h"

#include <dirent.h>
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdarg>
#include <cstddef>
#include <cstring>
#include <span>

#include "harness/sandbox/faults.h"
#include "harness/sandbox/hook.h"
#include "harness/sandbox/journal.h"
#include "harness/sandbox/redirect.h"
#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

/// An argument of a system call, which becomes whatever the function takes.
struct Word {
  long value;

  template <typename Type>
  operator Type() const {  // NOLINT(*-explicit-*)
    return (Type)value;    // NOLINT(*-c-style-cast, *-no-int-to-ptr)
  }
};

using Words = std::array<Word, 6>;

long open_raw(int folder, const char* path, int flags, mode_t mode) {
  // The caller's writes would not meet the hooks, so it cannot be given a late descriptor.
  return redirect_open(path, folder, flags).then([&](const char* actual) {
    return kernel_call(SYS_openat, folder, actual, flags, mode);
  });
}

/// A placeholder is listed with no type, so that the caller asks for its status.
long list_raw(int folder, char* buffer, std::size_t room) {
  const long size = kernel_call(SYS_getdents64, folder, buffer, room);
  for (long offset = 0; offset < size;) {
    auto* entry = reinterpret_cast<dirent64*>(buffer + offset);
    if (entry->d_type == DT_LNK) entry->d_type = DT_UNKNOWN;
    offset += entry->d_reclen;
  }
  return size;
}

long set_times_raw(int folder, const char* path, const timespec* times, int flags) {
  return path == nullptr ? futimens(folder, times) : utimensat(folder, path, times, flags);
}

struct RawCall {
  long number;
  long (*make)(const Words&);
};

#define RAW_CALL(name, call)                                \
  RawCall {                                                 \
    SYS_##name, [](const Words& w) -> long { return call; } \
  }

// The functions that have libc's names are our hooks.
constexpr std::array raw_calls{
    RAW_CALL(open, open_raw(AT_FDCWD, w[0], w[1], w[2])),
    RAW_CALL(openat, open_raw(w[0], w[1], w[2], w[3])),
    RAW_CALL(creat, creat(w[0], w[1])),
    RAW_CALL(getdents64, list_raw(w[0], w[1], w[2])),
    RAW_CALL(stat, stat(w[0], w[1])),
    RAW_CALL(lstat, lstat(w[0], w[1])),
    RAW_CALL(fstat, fstat(w[0], w[1])),
    RAW_CALL(newfstatat, fstatat(w[0], w[1], w[2], w[3])),
    RAW_CALL(statx, statx(w[0], w[1], w[2], w[3], w[4])),
    RAW_CALL(access, access(w[0], w[1])),
    RAW_CALL(faccessat, faccessat(w[0], w[1], w[2], 0)),
    RAW_CALL(readlink, readlink(w[0], w[1], w[2])),
    RAW_CALL(readlinkat, readlinkat(w[0], w[1], w[2], w[3])),
    RAW_CALL(chdir, chdir(w[0])),
    RAW_CALL(mkdir, mkdir(w[0], w[1])),
    RAW_CALL(mkdirat, mkdirat(w[0], w[1], w[2])),
    RAW_CALL(mknodat, mknodat(w[0], w[1], w[2], w[3])),
    RAW_CALL(symlink, symlink(w[0], w[1])),
    RAW_CALL(symlinkat, symlinkat(w[0], w[1], w[2])),
    RAW_CALL(link, link(w[0], w[1])),
    RAW_CALL(linkat, linkat(w[0], w[1], w[2], w[3], w[4])),
    RAW_CALL(unlink, unlink(w[0])),
    RAW_CALL(unlinkat, unlinkat(w[0], w[1], w[2])),
    RAW_CALL(rmdir, rmdir(w[0])),
    RAW_CALL(rename, rename(w[0], w[1])),
    RAW_CALL(renameat, renameat(w[0], w[1], w[2], w[3])),
    RAW_CALL(renameat2, renameat2(w[0], w[1], w[2], w[3], w[4])),
    RAW_CALL(truncate, truncate(w[0], w[1])),
    RAW_CALL(chmod, chmod(w[0], w[1])),
    RAW_CALL(fchmod, fchmod(w[0], w[1])),
    RAW_CALL(fchmodat, fchmodat(w[0], w[1], w[2], 0)),
    RAW_CALL(fchown, fchown(w[0], w[1], w[2])),
    RAW_CALL(fchownat, fchownat(w[0], w[1], w[2], w[3], w[4])),
    RAW_CALL(utimensat, set_times_raw(w[0], w[1], w[2], w[3])),
};

std::atomic<bool> catches_raw_calls;
std::atomic<long> loading_thread;
std::atomic<bool> is_scanning;

const RawCall* find_raw_call(long number) {
  const auto* found = std::ranges::find(raw_calls, number, &RawCall::number);
  return found == raw_calls.end() ? nullptr : found;
}

void on_trap(int, siginfo_t* info, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const RawCall* call = find_raw_call(info->si_syscall);
  const int error = errno;
  errno = ENOSYS;
  const long result = call == nullptr ? -1
                                      : call->make({{{registers[REG_RDI]},
                                                     {registers[REG_RSI]},
                                                     {registers[REG_RDX]},
                                                     {registers[REG_R10]},
                                                     {registers[REG_R8]},
                                                     {registers[REG_R9]}}});
  registers[REG_RAX] = result < 0 ? -errno : result;
  errno = error;
}

template <typename Type>
const Type* at_address(std::uintptr_t address) {
  return reinterpret_cast<const Type*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Rust's standard library imports both of these names. Searching all other code would mean
/// reading hundreds of megabytes of LibTorch and CUDA.
bool is_rust(const dl_phdr_info& object, const Elf64_Phdr& dynamic) {
  std::uintptr_t names = 0;
  std::size_t size = 0;
  for (const auto* entry = at_address<Elf64_Dyn>(object.dlpi_addr + dynamic.p_vaddr);
       entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_STRTAB) names = entry->d_un.d_ptr;
    if (entry->d_tag == DT_STRSZ) size = entry->d_un.d_val;
  }
  // The loader has made the address absolute, except in the vDSO. C++ libraries have megabytes of
  // names.
  if (names < object.dlpi_addr || size > 256 << 10) return false;
  const std::string_view text(at_address<char>(names), size);
  return text.find("_Unwind_Backtrace") != std::string_view::npos &&
         text.find("_Unwind_GetIPInfo") != std::string_view::npos;
}

/// Whether the code holds `mov $number, %eax`, or `push $number; pop %rax`, for one of our calls.
bool loads_call_number(std::string_view code) {
  for (; code.size() >= 3; code.remove_prefix(1)) {
    std::uint32_t number = UINT32_MAX;
    if (code[0] == '\xb8' && code.size() > sizeof(number))
      std::memcpy(&number, &code[1], sizeof(number));
    if (code[0] == '\x6a' && code[2] == '\x58') number = static_cast<unsigned char>(code[1]);
    if (find_raw_call(number) != nullptr) return true;
  }
  return false;
}

/// Adds the address after each `syscall` instruction that may be one of our calls.
void find_sites(std::string_view code, std::vector<std::uintptr_t>& sites) {
  constexpr std::size_t reach = 128;
  // Of the instruction's two bytes, the second is the rarer one.
  for (std::size_t at = 0; (at = code.find('\x05', at + 1)) != std::string_view::npos;) {
    const std::size_t start = at - std::min(at, reach);
    if (code[at - 1] == '\x0f' && loads_call_number(code.substr(start, at - start))) {
      sites.push_back(reinterpret_cast<std::uintptr_t>(code.data()) + at + 1);
    }
  }
}

/// A filter outlives exec, so it names exact addresses, which the next program will not share.
bool trap_sites(std::span<const std::uintptr_t> sites) {
  const auto load = [](std::uint32_t offset) {
    return sock_filter{BPF_LD | BPF_W | BPF_ABS, 0, 0, offset};
  };
  const auto compare = [](std::uint64_t value, std::size_t if_equal, std::uint8_t if_not) {
    return sock_filter{BPF_JMP | BPF_JEQ | BPF_K, static_cast<std::uint8_t>(if_equal), if_not,
                       static_cast<std::uint32_t>(value)};
  };
  constexpr sock_filter allow{BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW};
  constexpr std::uint32_t address = offsetof(seccomp_data, instruction_pointer);
  std::vector<sock_filter> filter{load(offsetof(seccomp_data, nr))};
  for (std::size_t i = 0; i < raw_calls.size(); ++i) {
    filter.push_back(compare(raw_calls[i].number, raw_calls.size() - i, 0));
  }
  filter.push_back(allow);
  for (const std::uintptr_t site : sites) {
    filter.insert(filter.end(), {load(address),
                                 compare(site, 0, 3),
                                 load(address + 4),
                                 compare(site >> 32, 0, 1),
                                 {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_TRAP}});
  }
  filter.push_back(allow);
  if (filter.size() > BPF_MAXINSNS) return false;

  struct sigaction action{};
  action.sa_sigaction = on_trap;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  catch_traps(action);
  prctl(PR_SET_NO_NEW_PRIVS, 1UL, 0UL, 0UL, 0UL);
  const sock_fprog program{static_cast<unsigned short>(filter.size()), filter.data()};
  return kernel_call(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
                     SECCOMP_FILTER_FLAG_TSYNC | SECCOMP_FILTER_FLAG_SPEC_ALLOW, &program) == 0;
}

int scan_object(dl_phdr_info* object, std::size_t, void*) {
  static std::vector<const void*>* scanned = nullptr;
  if (scanned == nullptr) scanned = new std::vector<const void*>;
  if (std::ranges::find(*scanned, object->dlpi_phdr) != scanned->end()) return 0;
  scanned->push_back(object->dlpi_phdr);
  const std::span segments(object->dlpi_phdr, object->dlpi_phnum);
  const auto dynamic = std::ranges::find(segments, Elf64_Word{PT_DYNAMIC}, &Elf64_Phdr::p_type);
  if (dynamic == segments.end() || !is_rust(*object, *dynamic)) return 0;
  std::vector<std::uintptr_t> sites;
  for (const Elf64_Phdr& segment : segments) {
    if (segment.p_type == PT_LOAD && (segment.p_flags & PF_X) != 0 &&
        (segment.p_flags & PF_R) != 0) {
      find_sites({at_address<char>(object->dlpi_addr + segment.p_vaddr), segment.p_filesz}, sites);
    }
  }
  if (!sites.empty() && !trap_sites(sites)) {
    record("raw_calls", *object->dlpi_name == '\0' ? program_invocation_name : object->dlpi_name);
  }
  return 0;
}

}  // namespace

HOOK(long, syscall, long number, ...) {
  Words words{};
  va_list rest;
  va_start(rest, number);
  for (Word& word : words) word.value = va_arg(rest, long);
  va_end(rest);
  // An allocator that is starting gets here before the sandbox is ready.
  if (const RawCall* call = catches_raw_calls ? find_raw_call(number) : nullptr)
    return call->make(words);
  return kernel_call(number, words[0].value, words[1].value, words[2].value, words[3].value,
                     words[4].value, words[5].value);
}

void catch_raw_calls() {
  catches_raw_calls = true;
  expect_new_code();
  look_at_new_code();
}

void expect_new_code() {
  if (catches_raw_calls) loading_thread = kernel_call(SYS_gettid);
}

void look_at_new_code() {
  if (loading_thread == 0 || is_scanning.exchange(true)) return;
  const int error = errno;
  // Only the thread that asked for the library knows that it has been loaded by now.
  long thread = kernel_call(SYS_gettid);
  loading_thread.compare_exchange_strong(thread, 0);
  dl_iterate_phdr(scan_object, nullptr);
  is_scanning = false;
  errno = error;
}

}  // namespace amp_regress::sandbox
