#include "harness/io/names.h"

#include <fnmatch.h>

#include <cctype>
#include <numeric>

namespace amp_regress {
namespace {

// Levenshtein distance, in which `*` stands for any run of letters, `?` for one, and case is free.
std::size_t edits_to_match(std::string_view glob, std::string_view name) {
  std::vector<std::size_t> row(name.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const unsigned char wanted : glob) {
    std::size_t diagonal = row[0];
    row[0] += wanted == '*' ? 0 : 1;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const bool fits = wanted == '?' || std::tolower(wanted) == name[i - 1];
      const std::size_t shorter = std::min(row[i], row[i - 1]);
      const std::size_t best =
          wanted == '*' ? shorter : std::min(shorter + 1, diagonal + (fits ? 0 : 1));
      diagonal = row[i];
      row[i] = best;
    }
  }
  return row.back();
}

}  // namespace

bool glob_matches(const std::string& glob, const std::string& name) {
  return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

std::vector<std::string> nearest_names(std::string_view glob, std::vector<std::string> candidates,
                                       std::size_t count) {
  std::vector<std::pair<std::size_t, std::size_t>> ranking;
  ranking.reserve(candidates.size());
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    ranking.emplace_back(edits_to_match(glob, candidates[i]), i);
  }
  std::ranges::sort(ranking);
  ranking.resize(std::min(count, ranking.size()));
  std::vector<std::string> nearest;
  nearest.reserve(ranking.size());
  for (const auto& [edits, index] : ranking) nearest.push_back(std::move(candidates[index]));
  return nearest;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

bool is_plain_name(std::string_view name) {
  return !name.empty() &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string_view::npos;
}

std::string shell_quoted(std::string_view text) {
  const bool is_safe = !text.empty() && std::ranges::all_of(text, [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_-./,:=").find(static_cast<char>(letter)) != std::string_view::npos;
  });
  if (is_safe) return std::string(text);
  std::string quoted = "'";
  for (const char letter : text)
    quoted += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return quoted + "'";
}

}  // namespace amp_regress
