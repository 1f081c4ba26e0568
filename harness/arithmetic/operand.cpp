#include "harness/arithmetic/operand.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>

#include "harness/arithmetic/scratch.h"

namespace amp_regress {
namespace {

/// Columns that lie side by side in the tensor.
struct Run {
  Index column;
  Index offset;
  Index length;
};

/// Where a region's columns lie for one tap. Every channel shares it.
class ColumnMap {
 public:
  ColumnMap(const Layout& layout, Index tap, const Region& region) : columns_(region.columns) {
    find_offsets(layout, tap, region.first_column, std::span(offsets_).first(columns_));
    for (Index column = 0; column < columns_;) {
      const Index first = column++;
      if (offsets_[first] == kOutside) {
        has_padding_ = true;
        continue;
      }
      while (column < columns_ && offsets_[column] == offsets_[column - 1] + 1) ++column;
      runs_[run_count_++] = {.column = first, .offset = offsets_[first], .length = column - first};
    }
  }

  template <typename T>
  void gather(const T* channel, T* row) const {
    if (has_short_runs()) {
      for (Index column = 0; column < columns_; ++column) {
        const Index offset = offsets_[column];
        row[column] = offset == kOutside ? T{} : channel[offset];
      }
      return;
    }
    if (has_padding_) std::fill_n(row, columns_, T{});
    for (const Run& run : runs()) copy(channel + run.offset, run.length, row + run.column);
  }

  void scatter(const float* row, float* channel) const {
    if (has_short_runs()) {
      for (Index column = 0; column < columns_; ++column) channel[offsets_[column]] = row[column];
      return;
    }
    for (const Run& run : runs()) copy(row + run.column, run.length, channel + run.offset);
  }

 private:
  [[nodiscard]] std::span<const Run> runs() const { return std::span(runs_).first(run_count_); }

  // Starting a run costs about as much as moving three elements singly.
  [[nodiscard]] bool has_short_runs() const { return 3 * run_count_ > columns_; }

  /// Moves of a fixed size, the last overlapping, beat a call of memcpy on runs this short.
  template <typename T, Index kPiece = 32 / sizeof(T)>
  static void copy(const T* from, Index length, T* to) {
    if constexpr (kPiece > 1) {
      if (length < kPiece) {
        copy<T, kPiece / 2>(from, length, to);
        return;
      }
    }
    for (Index next = 0; next < length; next += kPiece) {
      const Index at = std::min(next, length - kPiece);
      std::memcpy(to + at, from + at, kPiece * sizeof(T));
    }
  }

  std::array<Index, kMaxRegionSide> offsets_;
  std::array<Run, kMaxRegionSide> runs_;
  Index columns_;
  Index run_count_ = 0;
  bool has_padding_ = false;
};

Region flip(const Region& region) {
  return {.first_row = region.first_column,
          .rows = region.columns,
          .first_column = region.first_row,
          .columns = region.rows};
}

bool has_adjacent_columns(const Layout& layout) {
  return is_plain(layout) && (layout.sample_stride == 1 || layout.samples == 1);
}

/// The same matrix, described so that reading along the layout's rows follows memory.
Operand along_memory(const Operand& operand) {
  const Layout& layout = operand.layout;
  const bool column_major = is_plain(layout) && layout.channel_stride == 1 && layout.channels > 1 &&
                            (layout.sample_stride != 1 || layout.samples == 1);
  if (!column_major) return operand;
  return {.elements = operand.elements,
          .layout = plain_layout(layout.samples, layout.sample_stride, layout.channels, 1),
          .transposed = !operand.transposed};
}

/// Collects a region's elements, unconverted, into dense rows.
template <typename T>
const T* gather(const void* data, const Layout& layout, const Region& region) {
  thread_local Scratch<T> scratch;
  T* const dense = scratch.reserve(region.rows * region.columns);
  const T* const tensor = static_cast<const T*>(data);
  if (is_plain(layout)) {
    // Only here may strides be negative, which offsets cannot tell from padding.
    for (Index row = 0; row < region.rows; ++row) {
      const T* source = tensor + ((region.first_row + row) * layout.channel_stride) +
                        (region.first_column * layout.sample_stride);
      for (Index column = 0; column < region.columns; ++column) {
        dense[(row * region.columns) + column] = source[column * layout.sample_stride];
      }
    }
    return dense;
  }
  const Index taps = volume(layout.taps);
  for (Index first = 0; first < std::min(taps, region.rows); ++first) {
    const ColumnMap map(layout, (region.first_row + first) % taps, region);
    Index channel = (region.first_row + first) / taps;
    for (Index row = first; row < region.rows; row += taps, ++channel) {
      map.gather(tensor + (channel * layout.channel_stride), dense + (row * region.columns));
    }
  }
  return dense;
}

void read_rows(const Kernels& vector, Elements elements, const Layout& layout, const Region& region,
               Format format, Block to) {
  Index stride = region.columns;
  if (has_adjacent_columns(layout)) {
    stride = layout.channel_stride;
    elements = advance(elements, (region.first_row * stride) + region.first_column);
  } else if (size_of(elements.storage) == sizeof(float)) {
    elements.data = gather<float>(elements.data, layout, region);
  } else {
    elements.data = gather<std::uint16_t>(elements.data, layout, region);
  }
  vector.convert(elements, stride, region.rows, region.columns, format, to);
}

void write_rows(Block from, float* data, const Layout& layout, const Region& region) {
  const ColumnMap map(layout, 0, region);
  for (Index row = 0; row < region.rows; ++row) {
    map.scatter(from.data + (row * from.stride),
                data + ((region.first_row + row) * layout.channel_stride));
  }
}

Block staging_for(const Region& region) {
  thread_local Scratch<float> scratch;
  return {.data = scratch.reserve(region.rows * region.columns), .stride = region.columns};
}

}  // namespace

bool reads_across(const Operand& operand) { return along_memory(operand).transposed; }

void read(const Kernels& vector, const Operand& operand, const Region& region, Format format,
          Block to) {
  const Operand source = along_memory(operand);
  if (!source.transposed) {
    read_rows(vector, source.elements, source.layout, region, format, to);
    return;
  }
  const Region stored = flip(region);
  const Block staging = staging_for(stored);
  read_rows(vector, source.elements, source.layout, stored, format, staging);
  vector.transpose(staging, stored.rows, stored.columns, to);
}

void write(const Kernels& vector, Block from, const Result& result, const Region& region) {
  if (!result.transposed) {
    write_rows(from, result.data, result.layout, region);
    return;
  }
  const Region stored = flip(region);
  const Block staging = staging_for(stored);
  vector.transpose(from, region.rows, region.columns, staging);
  write_rows(staging, result.data, result.layout, stored);
}

}  // namespace amp_regress
