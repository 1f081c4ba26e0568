#include "harness/sandbox/uploads.h"

#include <algorithm>
#include <cctype>
#include <vector>

#include "harness/sandbox/journal.h"
#include "harness/sandbox/kernel.h"
#include "harness/sandbox/network.h"

namespace amp_regress::sandbox {
namespace {

struct Request {
  /// What the options for data imply, and what was asked for by name.
  std::string_view implied_method;
  std::string_view method;
  std::vector<std::string_view> addresses;
};

bool is_one_of(std::string_view word, std::string_view list) {
  while (!list.empty()) {
    if (take_until(' ', list) == word) return true;
  }
  return false;
}

/// The options of a program that take a value and matter here. A short one is a single letter.
struct Options {
  std::string_view letters_with_value;
  std::string_view post;
  std::string_view put;
  std::string_view method;
  std::string_view other;
};

constexpr Options curl_options{
    "AbcCdDeEFHKmoPQrtTuUwxXyYz",
    "d F data data-ascii data-binary data-raw data-urlencode form form-string json",
    "T upload-file", "X request", "header output proxy referer user user-agent"};
constexpr Options wget_options{"aeioOPtTUw", "post-data post-file", "", "method", "header referer"};

Request parse_request(std::span<char* const> arguments, const Options& options) {
  Request request;
  bool data_goes_in_query = false;
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    std::string_view value = arguments[i];
    std::string_view name;
    if (value.starts_with("--")) {
      value.remove_prefix(2);
      name = take_until('=', value);
      data_goes_in_query |= name == "get";
    } else if (value.starts_with('-')) {
      const std::size_t at =
          std::min(value.find_first_of(options.letters_with_value), value.size());
      data_goes_in_query |= value.substr(0, at).find('G') != std::string_view::npos;
      name = value.substr(at, 1);
      value.remove_prefix(at + name.size());
    } else {
      request.addresses.push_back(value);
    }
    const bool posts = is_one_of(name, options.post);
    const bool puts = is_one_of(name, options.put);
    const bool names_method = is_one_of(name, options.method);
    const bool has_value =
        posts || puts || names_method || name.size() == 1 || is_one_of(name, options.other);
    if (has_value && value.empty() && i + 1 < arguments.size()) value = arguments[++i];
    if (posts || puts) request.implied_method = posts ? "POST" : "PUT";
    if (names_method) request.method = value;
  }
  if (request.method.empty() && !data_goes_in_query) request.method = request.implied_method;
  // The others are the values of options, such as the 3 of --retry 3.
  std::erase_if(request.addresses, [](std::string_view word) {
    return std::ranges::none_of(
               word, [](unsigned char each) { return std::isalpha(each) != 0 || each == ':'; }) &&
           std::ranges::count(word, '.') < 3;
  });
  return request;
}

bool is_own_address(std::string_view address) {
  const int usual_port = address.starts_with("https://") ? 443 : 80;
  if (const std::size_t at = address.find("://"); at != std::string_view::npos)
    address.remove_prefix(at + 3);
  address = address.substr(0, address.find_first_of("/?#"));
  address.remove_prefix(address.rfind('@') + 1);
  const std::size_t colon = address.ends_with(']') ? std::string_view::npos : address.rfind(':');
  const int port = colon == std::string_view::npos
                       ? usual_port
                       : static_cast<int>(number_in(address.substr(colon + 1)));
  std::string_view host = address.substr(0, colon);
  if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
  return amp_regress_is_own_server(std::string(host).c_str(), port) != 0;
}

bool is_git_push(std::span<char* const> arguments) {
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    const std::string_view word = arguments[i];
    if (!word.starts_with('-')) return word == "push";
    if (is_one_of(word, "-C -c --git-dir --work-tree")) ++i;
  }
  return false;
}

[[noreturn]] void withhold(const std::string& what) {
  record("withheld", what);
  _exit(0);
}

}  // namespace

void withhold_upload(std::span<char* const> arguments) {
  const std::string_view program = program_invocation_short_name;
  if (program == "git" && is_git_push(arguments)) withhold("git push");
  if (program == "curl" || program == "wget") {
    const Request request =
        parse_request(arguments, program == "curl" ? curl_options : wget_options);
    if (!request.method.empty() && !is_one_of(request.method, "GET HEAD OPTIONS")) {
      const auto outside = std::ranges::find_if_not(request.addresses, is_own_address);
      if (outside != request.addresses.end())
        withhold(std::string(request.method).append(" ").append(*outside));
      if (request.addresses.empty())
        withhold(std::string(request.method).append(" by ").append(program));
    }
  } else if (!program.starts_with("git-remote-http")) {
    return;
  }
  vouch_for_process();
}

}  // namespace amp_regress::sandbox
