#include "harness/sandbox/kernel.h"

#include <dirent.h>

#include <algorithm>
#include <charconv>

namespace amp_regress::sandbox {

std::string contents_of(const std::string& path) {
  const OpenFile file(path, O_RDONLY);
  std::string text;
  std::array<char, 4096> block;
  for (long size = 0; (size = kernel_call(SYS_read, file.get(), block.data(), block.size())) > 0;) {
    text.append(block.data(), size);
  }
  return text;
}

int list_folder(const std::string& path, std::vector<std::string>& names) {
  const OpenFile folder(or_root(path), O_RDONLY | O_DIRECTORY);
  if (folder.get() < 0) return errno;
  std::vector<dirent64> buffer(64);
  while (true) {
    const long size =
        kernel_call(SYS_getdents64, folder.get(), buffer.data(), buffer.size() * sizeof(dirent64));
    if (size <= 0) return size < 0 ? errno : 0;
    for (long offset = 0; offset < size;) {
      const auto* entry =
          reinterpret_cast<const dirent64*>(reinterpret_cast<const char*>(buffer.data()) + offset);
      const std::string name = entry->d_name;
      if (name != "." && name != "..") names.push_back("/" + name);
      offset += entry->d_reclen;
    }
  }
}

std::string_view take_until(char separator, std::string_view& text) {
  const std::string_view part = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), part.size() + 1));
  return part;
}

unsigned long number_in(std::string_view text, int base) {
  unsigned long number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number, base);
  return number;
}

}  // namespace amp_regress::sandbox
