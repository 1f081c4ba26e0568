// Chains of fused multiply-adds with fp32 sums: the CPU's own instruction, one sum in each lane.

HWY_BEFORE_NAMESPACE();
namespace amp_regress::internal::HWY_NAMESPACE {
namespace {

struct Fp32Chain {
  static constexpr Index kMaxRows = kStripRows;
  static constexpr Index kMaxVectors = kHas32Registers ? 4 : 2;

  template <Index kRows, Index kVectors>
  static HWY_NOINLINE void run(const Part& part) {
    auto sums = load_sums<kRows, kVectors>(part.sums);
    const float* a = part.a;
    const float* b = part.b;
    const float* const end = a + part.depth;
    do {
      std::array<Floats, kVectors> right;
      AMP_REGRESS_UNROLL for (Index v = 0; v < kVectors; ++v) {
        right[v] = hn::Load(kF32, b + (v * kLanes));
      }
      AMP_REGRESS_UNROLL for (Index r = 0; r < kRows; ++r) {
        const Floats left = hn::Set(kF32, a[r * kDepth]);
        AMP_REGRESS_UNROLL for (Index v = 0; v < kVectors; ++v) {
          sums[r][v] = hn::MulAdd(left, right[v], sums[r][v]);
        }
      }
      b += kPanelWidth;
    } while (++a != end);
    store_sums<kRows, kVectors>(sums, part.sums);
  }
};

void fp32_chain(const Tile& tile) { cover<Fp32Chain>(tile); }

template <Index kSums>
HWY_INLINE void depthwise_sums(const DepthwiseSums& work, Index first) {
  constexpr Index kWidth = kDepthwiseVectors * kLanes;
  float* const output = work.sums + (first * kWidth);
  Registers<Floats, kSums, kDepthwiseVectors> sums;
  AMP_REGRESS_UNROLL for (Index i = 0; i < kSums; ++i) {
    AMP_REGRESS_UNROLL for (Index v = 0; v < kDepthwiseVectors; ++v) {
      sums[i][v] = hn::Load(kF32, output + (i * kWidth) + (v * kLanes));
    }
  }
  const std::int32_t* table = work.table + (first * work.sum_stride);
  for (Index k = 0; k < work.term_count; ++k, table += work.term_stride) {
    AMP_REGRESS_UNROLL for (Index i = 0; i < kSums; ++i) {
      const float* item = work.gathered + (table[i * work.sum_stride] * kWidth);
      AMP_REGRESS_UNROLL for (Index v = 0; v < kDepthwiseVectors; ++v) {
        sums[i][v] = hn::MulAdd(hn::Load(kF32, work.shared + (k * kWidth) + (v * kLanes)),
                                hn::Load(kF32, item + (v * kLanes)), sums[i][v]);
      }
    }
  }
  AMP_REGRESS_UNROLL for (Index i = 0; i < kSums; ++i) {
    AMP_REGRESS_UNROLL for (Index v = 0; v < kDepthwiseVectors; ++v) {
      hn::Store(sums[i][v], kF32, output + (i * kWidth) + (v * kLanes));
    }
  }
}

void depthwise(const DepthwiseSums& work) {
  // Several sums at once hide the instruction's latency. Fives leave no lone sum of 9 or 25 taps.
  Index first = 0;
  if (work.sum_count % 4 != 0) {
    for (; first + 5 <= work.sum_count; first += 5) depthwise_sums<5>(work, first);
  }
  for (; first + 4 <= work.sum_count; first += 4) depthwise_sums<4>(work, first);
  for (; first < work.sum_count; ++first) depthwise_sums<1>(work, first);
}

}  // namespace
}  // namespace amp_regress::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
