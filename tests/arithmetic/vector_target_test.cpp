#include "harness/arithmetic/vector_target.h"

#include <gmock/gmock.h>

#include "harness/arithmetic/kernels/estimates.h"
#include "harness/io/input_error.h"
#include "tests/arithmetic/support.h"

namespace amp_regress {
namespace {

// Without this, every test "on every target" could be testing the same one.
TEST(VectorTarget, SwitchesTheKernels) {
  const std::vector<std::string> targets = vector_targets();
  on_every_target([&](const std::string& target) {
    if (target.starts_with("avx3")) {
      EXPECT_EQ(internal::kernels().estimates->needs_floats, target == "avx3");
      EXPECT_EQ(internal::kernels().lanes, 16);
    } else {
      EXPECT_EQ(internal::kernels().lanes, target == "avx2" ? 8 : 1);
    }
    EXPECT_EQ(vector_targets(), targets);
  });
}

TEST(VectorTarget, NamesTheChoicesForAnUnknownName) {
  EXPECT_THAT([] { use_vector_target("mmx"); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr(vector_targets().front())));
}

}  // namespace
}  // namespace amp_regress
