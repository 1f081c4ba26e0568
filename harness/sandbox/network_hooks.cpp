// Hooks that tell the command's own servers from all others. A rerun reaches only its own, and a
// first run's other connections are recorded. Each address that a process binds is noted in the
// scratch folder, where the others look it up.

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>

#include "harness/sandbox/hook.h"
#include "harness/sandbox/journal.h"
#include "harness/sandbox/network.h"
#include "harness/sandbox/redirect.h"
#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

constexpr socklen_t name_offset = offsetof(sockaddr_un, sun_path);

bool process_is_vouched_for = false;
thread_local bool thread_is_vouched_for = false;

bool is_internet(const sockaddr* address, socklen_t size) {
  return (address->sa_family == AF_INET || address->sa_family == AF_INET6) &&
         size >= sizeof(sockaddr_in);
}

/// The port is at the same offset in both kinds of internet address.
int port_of(const sockaddr* address) {
  return ntohs(reinterpret_cast<const sockaddr_in*>(address)->sin_port);
}

/// Returns the path of a Unix socket, or its abstract name, which starts with a null character.
std::string unix_name(const sockaddr* address, socklen_t size) {
  if (address->sa_family != AF_UNIX || size <= name_offset) return "";
  const char* name = reinterpret_cast<const sockaddr_un*>(address)->sun_path;
  const std::size_t room = std::min<std::size_t>(size, sizeof(sockaddr_un)) - name_offset;
  return {name, *name == '\0' ? room : strnlen(name, room)};
}

bool is_path(const std::string& name) { return !name.empty() && name.front() != '\0'; }

std::string note_path(const std::string& key) {
  return current_settings()->scratch + "/sockets/" + key;
}

void note(const std::string& key, const std::string& text = "bound") {
  kernel_call(SYS_symlinkat, text.c_str(), AT_FDCWD, note_path(key).c_str());
}

bool is_noted(const std::string& key) { return !link_target(note_path(key)).empty(); }

int type_of(int socket) {
  int type = 0;
  socklen_t size = sizeof(type);
  getsockopt(socket, SOL_SOCKET, SO_TYPE, &type, &size);
  return type;
}

std::string port_key(int type, int port) {
  return "port-" + std::to_string(type) + "-" + std::to_string(port);
}

std::string name_key(const std::string& name) {
  return "name-" + std::to_string(std::hash<std::string>()(name));
}

std::string inode_key(int socket) {
  struct stat status{};
  status_of("", status, socket);
  return "inode-" + std::to_string(status.st_ino);
}

void note_own_address(int socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  if (error_of(SYS_getsockname, socket, address, &size) != 0) return;
  if (is_internet(address, size)) note(port_key(type_of(socket), port_of(address)));
  if (address->sa_family == AF_UNIX) note(name_key(unix_name(address, size)));
}

/// The kernel lets a socket bind only to the addresses of its own machine.
bool is_this_machine(const sockaddr* address, socklen_t size) {
  sockaddr_in6 any_port{};
  size = std::min<socklen_t>(size, sizeof(any_port));
  std::memcpy(&any_port, address, size);
  any_port.sin6_port = 0;
  const OpenFile probe(socket(address->sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return error_of(SYS_bind, probe.get(), &any_port, size) == 0;
}

bool is_guarded_or_own(int socket, const sockaddr* address, socklen_t size) {
  return process_is_vouched_for || thread_is_vouched_for ||
         (is_noted(port_key(type_of(socket), port_of(address))) && is_this_machine(address, size));
}

/// A rank may connect before the command's server has its port, so the verdict looks at the note.
void record_connection(const sockaddr* address, socklen_t size, const void* caller) {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  Dl_info library{};
  dladdr(caller, &library);
  const int port = port_of(address);
  record("connection",
         std::string(host.data()) + " " + std::to_string(port) + " " +
             (is_this_machine(address, size) ? port_key(SOCK_STREAM, port) : "elsewhere") + " " +
             (library.dli_fname == nullptr ? "" : library.dli_fname));
}

/// An address holds 107 characters, which the path of a copy may exceed. It is therefore named by
/// way of a descriptor of its folder.
template <typename Call>
auto with_short_address(const std::string& path, Call call) {
  const std::string parent = parent_of(path);
  const OpenFile folder(or_root(parent), O_PATH);
  const std::string name = descriptor_link(folder.get()) + path.substr(parent.size());
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  name.copy(address.sun_path, sizeof(address.sun_path) - 1);
  return name.size() < sizeof(address.sun_path)
             ? call(reinterpret_cast<const sockaddr*>(&address), socklen_t{sizeof(address)})
             : fail(ENAMETOOLONG);
}

template <typename Call>
auto if_reachable(int socket, const sockaddr* address, socklen_t size, Call call)
    -> decltype(call(address, size)) {
  if (!has_private_files() || address == nullptr || size < sizeof(sa_family_t)) {
    return call(address, size);
  }
  if (is_internet(address, size)) {
    const bool may_reach =
        !current_settings()->is_rerun || is_guarded_or_own(socket, address, size);
    return may_reach ? call(address, size) : fail(ECONNREFUSED);
  }
  const Settings& settings = *current_settings();
  const std::string name = unix_name(address, size);
  if (!is_path(name)) {
    const bool may_reach = !settings.is_rerun || name.empty() || is_noted(name_key(name));
    return may_reach ? call(address, size) : fail(ECONNREFUSED);
  }
  return redirect(Use::read, name.c_str()).then([&](const std::string& actual) {
    const bool is_ours = is_within(actual, settings.shared) || is_noted(name_key(actual)) ||
                         as_seen(actual) != actual;
    if (!is_ours && settings.is_rerun) return decltype(call(address, size)){fail(ECONNREFUSED)};
    return actual == name ? call(address, size) : with_short_address(actual, call);
  });
}

}  // namespace

void vouch_for_process() { process_is_vouched_for = true; }

void amp_regress_vouch(int vouches) { thread_is_vouched_for = vouches != 0; }

int amp_regress_is_own_server(const char* host, int port) {
  addrinfo* found = nullptr;
  if (!is_noted(port_key(SOCK_STREAM, port)) || getaddrinfo(host, nullptr, nullptr, &found) != 0)
    return 0;
  bool is_own = false;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    is_own = is_own || is_this_machine(each->ai_addr, each->ai_addrlen);
  }
  freeaddrinfo(found);
  return is_own ? 1 : 0;
}

HOOK(int, bind, int socket, const sockaddr* address, socklen_t size) {
  const auto bind_to = [&](const sockaddr* to, socklen_t to_size) {
    return NEXT(bind)(socket, to, to_size);
  };
  if (current_settings() == nullptr || address == nullptr) return bind_to(address, size);
  const std::string name = unix_name(address, size);
  if (!is_path(name)) {
    if (bind_to(address, size) != 0) return -1;
    note_own_address(socket);
    return 0;
  }
  const Redirected file = redirect(Use::create, name.c_str());
  if (file.error() != 0) return fail(file.error() == EEXIST ? EADDRINUSE : file.error());
  // A datagram socket is answered at the address that it was bound to, so that is kept if it can
  // be.
  const bool stays = name == file.path();
  if ((stays ? bind_to(address, size) : with_short_address(file.path(), bind_to)) != 0) return -1;
  note(name_key(file.path()));
  if (!stays) note(inode_key(socket), name);
  return 0;
}

// A socket that listens without having been bound is given a port.
HOOK(int, listen, int socket, int backlog) {
  const int result = NEXT(listen)(socket, backlog);
  if (result == 0 && current_settings() != nullptr) note_own_address(socket);
  return result;
}

// Python's multiprocessing tells its workers the address that this function returns.
HOOK(int, getsockname, int socket, sockaddr* address, socklen_t* size) {
  const socklen_t room = size == nullptr ? 0 : *size;
  const int result = NEXT(getsockname)(socket, address, size);
  if (result != 0 || current_settings() == nullptr || room <= name_offset ||
      address->sa_family != AF_UNIX) {
    return result;
  }
  if (const std::string name = link_target(note_path(inode_key(socket))); !name.empty()) {
    *size = static_cast<socklen_t>(name_offset + name.size() + 1);
    std::memcpy(reinterpret_cast<sockaddr_un*>(address)->sun_path, name.c_str(),
                std::min(*size, room) - name_offset);
  }
  return 0;
}

HOOK(int, connect, int socket, const sockaddr* address, socklen_t size) {
  const int result = if_reachable(
      socket, address, size,
      [&](const sockaddr* to, socklen_t to_size) { return NEXT(connect)(socket, to, to_size); });
  const int error = errno;
  if ((result == 0 || error == EINPROGRESS) && has_private_files() && is_internet(address, size) &&
      type_of(socket) == SOCK_STREAM && !is_guarded_or_own(socket, address, size)) {
    record_connection(address, size, __builtin_return_address(0));
  }
  errno = error;
  return result;
}

HOOK(ssize_t, sendto, int socket, const void* data, size_t data_size, int flags,
     const sockaddr* address, socklen_t size) {
  return if_reachable(socket, address, size, [&](const sockaddr* to, socklen_t to_size) {
    return NEXT(sendto)(socket, data, data_size, flags, to, to_size);
  });
}

HOOK(ssize_t, sendmsg, int socket, const msghdr* message, int flags) {
  const auto* address = static_cast<const sockaddr*>(message->msg_name);
  return if_reachable(socket, address, message->msg_namelen,
                      [&](const sockaddr* to, socklen_t to_size) {
                        msghdr redirected = *message;
                        redirected.msg_name = const_cast<sockaddr*>(to);
                        redirected.msg_namelen = to_size;
                        return NEXT(sendmsg)(socket, &redirected, flags);
                      });
}

}  // namespace amp_regress::sandbox
