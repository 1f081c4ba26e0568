// The driver is loaded at run time, so that one build serves machines with and without it, and
// none needs the CUDA Toolkit.
#include "harness/device/cuda_driver.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <regex>

namespace amp_regress {
namespace {

// From cuda.h.
constexpr int cuda_success = 0;
constexpr int cuda_error_stub_library = 34;
constexpr int cuda_error_no_device = 100;
constexpr int attribute_capability_major = 75;
constexpr int attribute_capability_minor = 76;
constexpr int missing_function = -1;

template <typename... Arguments>
int call(void* driver, const char* name, Arguments... arguments) {
  auto* const function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
  return function == nullptr ? missing_function : function(arguments...);
}

std::string first_line(const std::filesystem::path& file) {
  std::string line;
  std::ifstream stream(file);
  std::getline(stream, line);
  return line;
}

// A container sees its host's PCI bus whether or not it was given a GPU, so there only a device
// file counts.
bool gpu_is_installed() {
  std::error_code ignored;
  if (std::filesystem::exists("/dev/nvidiactl", ignored)) return true;
  if (std::filesystem::exists("/.dockerenv", ignored) ||
      std::filesystem::exists("/run/.containerenv", ignored)) {
    return false;
  }
  bool found = false;
  for (const auto& card : std::filesystem::directory_iterator("/sys/bus/pci/devices", ignored)) {
    const bool is_display = first_line(card.path() / "class").starts_with("0x03");
    found = found || (is_display && first_line(card.path() / "vendor") == "0x10de");
  }
  return found;
}

bool gpus_are_hidden() {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr && (visible[0] == '\0' || visible[0] == '-');
}

std::string version_of(void* driver) {
  const std::string banner = first_line("/proc/driver/nvidia/version");
  std::smatch match;
  if (std::regex_search(banner, match, std::regex(R"(\d{3}\.\d+(\.\d+)?)"))) return match.str();
  int version = 0;
  call(driver, "cuDriverGetVersion", &version);
  return fmt::format("for CUDA {}.{}", version / 1000, version % 1000 / 10);
}

int add_gpu(void* driver, int index, std::vector<Gpu>& gpus) {
  int device = 0;
  std::array<char, 256> name{};
  Capability capability;
  for (const int status :
       {call(driver, "cuDeviceGet", &device, index),
        call(driver, "cuDeviceGetName", name.data(), static_cast<int>(name.size() - 1), device),
        call(driver, "cuDeviceGetAttribute", &capability.major, attribute_capability_major, device),
        call(driver, "cuDeviceGetAttribute", &capability.minor, attribute_capability_minor,
             device)}) {
    if (status != cuda_success) return status;
  }
  gpus.push_back(real_gpu(index, name.data(), capability));
  return cuda_success;
}

}  // namespace

DriverReport query_driver() {
  DriverReport report;
  if (gpus_are_hidden()) return report;
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (driver == nullptr) {
    if (gpu_is_installed()) report.fault = "its driver library, libcuda.so.1, cannot be loaded";
    return report;
  }

  int count = 0;
  int status = call(driver, "cuInit", 0U);
  if (status == cuda_success) status = call(driver, "cuDeviceGetCount", &count);
  for (int index = 0; index < count && status == cuda_success; ++index) {
    status = add_gpu(driver, index, report.gpus);
  }
  const bool sees_none = status == cuda_error_no_device || status == cuda_error_stub_library;
  if (status == cuda_success) {
    report.version = version_of(driver);
  } else if (!sees_none || gpu_is_installed()) {
    const char* name = "an unknown error";
    call(driver, "cuGetErrorName", status, &name);
    report.fault =
        fmt::format("its driver answers with {} ({})", name == nullptr ? "an error" : name, status);
    report.gpus.clear();
  }
  return report;
}

}  // namespace amp_regress
