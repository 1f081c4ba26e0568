#include "harness/device/gpu.h"

#include <gtest/gtest.h>

#include "harness/training/guards.h"

namespace amp_regress {
namespace {

TEST(Gpu, RealCardsAreNamedAndClassified) {
  struct Card {
    const char* name;
    Capability capability;
    const char* id;
    Format safe;
  };
  for (const Card& card : std::initializer_list<Card>{
           {"NVIDIA GeForce GTX 1080", {6, 1}, "cuda_gtx1080", Format::bf16},
           {"Tesla P100-PCIE-16GB", {6, 0}, "cuda_p100", Format::bf16},
           {"NVIDIA GeForce GTX 1650", {7, 5}, "cuda_gtx1650", Format::bf16},
           {"NVIDIA GeForce GTX 1660 Ti with Max-Q Design", {7, 5}, "cuda_gtx1660ti", Format::bf16},
           {"NVIDIA T400 4GB", {7, 5}, "cuda_t400", Format::bf16},
           {"Quadro T1000", {7, 5}, "cuda_t1000", Format::bf16},
           {"NVIDIA GeForce MX450", {7, 5}, "cuda_mx450", Format::bf16},
           {"Tesla T4", {7, 5}, "cuda_t4", Format::fp16},
           {"NVIDIA GeForce RTX 2080 SUPER", {7, 5}, "cuda_rtx2080super", Format::fp16},
           {"Tesla V100-SXM2-32GB", {7, 0}, "cuda_v100", Format::fp16},
           {"NVIDIA A100-SXM4-80GB", {8, 0}, "cuda_a100", Format::fp16},
           {"NVIDIA GeForce MX570", {8, 6}, "cuda_mx570", Format::fp16},
           {"NVIDIA GeForce RTX 4090", {8, 9}, "cuda_rtx4090", Format::fp16},
           {"NVIDIA RTX 6000 Ada Generation", {8, 9}, "cuda_rtx6000ada", Format::fp16},
           {"NVIDIA H100 80GB HBM3", {9, 0}, "cuda_h100", Format::fp16},
           {"NVIDIA B200", {10, 0}, "cuda_b200", Format::fp16},
           {"NVIDIA Graphics Device", {14, 0}, "cuda_graphicsdevice", Format::fp16}}) {
    const Gpu gpu = real_gpu(0, card.name, card.capability);
    EXPECT_EQ(gpu.id, card.id);
    EXPECT_EQ(mixed_precision_for(gpu), card.safe) << card.name;
  }
}

TEST(Gpu, EachProfileIsClassifiedLikeTheRealCardOfItsName) {
  for (const Profile& profile : profiles()) {
    const Gpu real = real_gpu(0, profile.device_name, profile.capability);
    EXPECT_EQ(real.has_tensor_cores, emulated_gpu(profile).has_tensor_cores) << profile.name;
    EXPECT_EQ(real.has_tf32(), supports_tf32(profile)) << profile.name;
  }
}

}  // namespace
}  // namespace amp_regress
