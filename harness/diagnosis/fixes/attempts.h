#pragma once

#include <string>
#include <utility>

#include "harness/diagnosis/fixes/fix_search.h"
#include "harness/diagnosis/fixes/line_search.h"

namespace amp_regress {

/// The kinds of change that can be tried. Each is run as a patch where the loop can write one, and
/// otherwise by other settings.
class Attempts {
 public:
  Attempts(const Evidence& evidence, Cause cause, Trials& trials, const OnFix& on_fix)
      : evidence_(evidence),
        trials_(trials),
        loop_(trials.loop()),
        own_(loop_.settings),
        cause_(cause),
        on_fix_(on_fix) {}

  [[nodiscard]] const FixesTried& tried() const { return tried_; }

  /// Whether a fix leaves no finding, and is one that the user can take as it stands.
  [[nodiscard]] bool has_whole_cure() const;

  void try_dynamic_scaler();
  void try_fixed_scales();
  void try_remedies();
  void try_fp32_lines(const Wish& wish);
  void try_library_setting();
  void try_library_lines(const Wish& wish);
  void try_fp32_modules(const std::optional<Fault>& fault);
  void try_bf16_modules(const std::optional<Fault>& fault);
  void try_other_format();
  void try_other_gpu();
  void try_fp32();

  /// Where the remedies are about a place, such as the line that clips.
  void set_site(const Site& site) { site_ = site; }

 private:
  [[nodiscard]] Settings with(Precision precision, Scaler scaler) const;
  [[nodiscard]] LineSearchOptions line_search(int most_runs) const;
  [[nodiscard]] Wish wish_for(const Fix& fix) const;
  bool try_patches(const Wish& wish, const Fix& fix);
  void attempt(const Settings& settings, const Fix& fix);
  void add(const Fix& fix, const Settings& settings);
  void note_failure(const Settings& settings);
  void in_vain(std::string what) { tried_.in_vain.push_back(std::move(what)); }

  const Evidence& evidence_;
  Trials& trials_;
  const TrainingLoop& loop_;
  const Settings& own_;
  Cause cause_;
  const OnFix& on_fix_;
  Site site_;
  FixesTried tried_;
};

}  // namespace amp_regress
