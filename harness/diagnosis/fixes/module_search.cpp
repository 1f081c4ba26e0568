// Bisects for the shortest stretch of the model, in the order that it runs, which cures the run,
// and then drops what that can do without.
#include "harness/diagnosis/fixes/module_search.h"

#include <algorithm>
#include <cctype>
#include <functional>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "harness/diagnosis/fixes/verification.h"

namespace amp_regress {
namespace {

using Paths = std::vector<std::string>;

// Each module that might be dropped costs a run. Work is counted in forward multiply-adds, and not
// in seconds, so that the answer does not depend on the machine's load.
constexpr double pruning_work_limit = 3e9;
constexpr double narrow_margin_bits = 2;

bool is_within(const std::string& path, const std::string& outer) {
  return path.starts_with(outer) && (path.size() == outer.size() || path[outer.size()] == '.');
}

// The modules that were called. A container that never is, such as a ModuleList, cannot be wrapped.
class ModuleTree {
 public:
  explicit ModuleTree(const std::vector<ModuleWork>& modules) {
    for (const ModuleWork& module : modules) {
      if (!module.path.empty() && !is_in_other_model(module.path)) called_.insert(module.path);
    }
    for (const ModuleWork& module : modules) {
      const auto next = called_.lower_bound(module.path + '.');
      if (!has(module.path) || (next != called_.end() && is_within(*next, module.path))) continue;
      for (const std::string& outer : lineage(module.path)) {
        auto& [first, last] = spans_.try_emplace(outer, leaves_.size(), 0).first->second;
        last = leaves_.size();
      }
      leaves_.push_back(module.path);
    }
  }

  [[nodiscard]] int size() const { return static_cast<int>(leaves_.size()); }
  [[nodiscard]] bool has(const std::string& path) const { return called_.contains(path); }

  // The leaves from `begin` up to `end`, each in the outermost module that has no others.
  [[nodiscard]] Paths stretch(int begin, int end) const {
    Paths paths;
    for (int i = begin; i < end; ++i) {
      for (const std::string& outer : lineage(leaves_[i])) {
        const auto [first, last] = spans_.at(outer);
        if (std::cmp_less(first, begin) || std::cmp_greater_equal(last, end)) continue;
        if (std::ranges::count(paths, outer) == 0) paths.push_back(outer);
        break;
      }
    }
    return paths;
  }

 private:
  // Outermost first, and ending with the path itself.
  [[nodiscard]] Paths lineage(const std::string& path) const {
    Paths paths;
    for (std::size_t end = 0; end != std::string::npos;) {
      end = path.find('.', end + 1);
      if (has(path.substr(0, end))) paths.push_back(path.substr(0, end));
    }
    return paths;
  }

  std::set<std::string> called_;
  Paths leaves_;
  std::map<std::string, std::pair<std::size_t, std::size_t>> spans_;
};

// The shortest run that still shows the failure.
class Screen {
 public:
  Screen(const Evidence& evidence, const std::optional<Fault>& fault, Trials& trials)
      : trials_(trials), settings_(trials.loop().settings), steps_(trials.whole_steps()) {
    needs_whole_run_ = !evidence.nonfinite || !fault ||
                       (evidence.outcome != Outcome::nonfinite_loss &&
                        evidence.outcome != Outcome::nonfinite_grads);
    if (needs_whole_run_) return;
    steps_ = 1 + std::min(steps_, first_bad_step(evidence.trace).value_or(steps_));
    if (!is_dynamic(settings_.scaler) || fault->site.phase != Phase::backward) return;
    // A dynamic scaler takes many steps to back off to 1, where a run without one starts.
    Settings unscaled = settings_;
    unscaled.scaler = Scaler::off;
    const Trials::Trial* const trial = trials.run(unscaled, steps_);
    if (trial == nullptr || !trial->broke_down || trial->trace.error) return;
    settings_ = unscaled;
    steps_ = static_cast<int>(trial->trace.steps.size());
  }

  [[nodiscard]] int steps() const { return steps_; }

  bool passes(const Paths& modules) {
    if (modules.empty()) return false;
    settings_.fp32_modules = modules;
    return needs_whole_run_ ? trials_.cures(settings_) : trials_.survives(settings_, steps_);
  }

  bool cures(const ModuleChoice& choice) {
    if (choice.paths.empty()) return false;
    settings_.fp32_modules = choice.paths;
    // A run ends where it breaks down, so a short one ahead of it would save nothing.
    const bool is_quicker = settings_.scaler != trials_.loop().settings.scaler;
    if (is_quicker && !trials_.survives(settings_, std::max(steps_, trials_.whole_steps()))) {
      return false;
    }
    return trials_.cures(keeping_in_fp32(choice, trials_));
  }

 private:
  Trials& trials_;
  Settings settings_;
  int steps_;
  bool needs_whole_run_ = false;
};

// The least number from `low` to `high` that passes; `high` is known to.
int bisect(int low, int high, auto passes) {
  return *std::ranges::partition_point(std::views::iota(low, high + 1),
                                       [&](int n) { return n != high && !passes(n); });
}

double work_in(const std::string& outer, const Evidence& evidence) {
  double work = 0;
  for (const ModuleWork& module : evidence.modules) {
    if (is_within(module.path, outer)) work += module.multiply_adds;
  }
  return work;
}

// Where either of two modules would do, the costlier goes.
Paths pruned(Paths modules, const Evidence& evidence, int steps, auto passes) {
  const double work = static_cast<double>(modules.size()) * steps * work_per_step(evidence);
  if (work > pruning_work_limit) return modules;
  Paths by_work = modules;
  std::ranges::stable_sort(by_work, std::greater(),
                           [&](const auto& path) { return work_in(path, evidence); });
  for (const std::string& module : by_work) {
    Paths others = modules;
    std::erase(others, module);
    if (passes(others)) modules = others;
  }
  return modules;
}

// "wo" for "block.3.wo", and "mlp.0" for "block.3.mlp.0"; empty for a module at the top.
std::string kind_of_module(const std::string& path) {
  for (std::size_t dot = path.rfind('.'); dot != std::string::npos && dot > 0;
       dot = path.rfind('.', dot - 1)) {
    if (std::isdigit(static_cast<unsigned char>(path[dot + 1])) == 0) return path.substr(dot + 1);
  }
  return "";
}

// A fault in one layer usually waits in the same place of the next. The suspects are the module at
// fault, and the last product inside it, whose result its own code goes on with.
std::vector<ModuleChoice> kinds_near(const Site& site, const Evidence& evidence) {
  const std::string path = site.path();
  std::string last_product;
  for (const ModuleWork& module : evidence.modules) {
    if (module.multiply_adds > 0 && is_within(module.path, path)) last_product = module.path;
  }
  std::vector<ModuleChoice> kinds;
  for (const std::string& suspect : {last_product, path}) {
    ModuleChoice choice{.kind = kind_of_module(suspect)};
    if (choice.kind.empty() || (!kinds.empty() && kinds[0].kind == choice.kind)) continue;
    for (const ModuleWork& module : evidence.modules) {
      const bool is_same_model = site.model.empty() || is_within(module.path, site.model);
      if (is_same_model && module.path.ends_with('.' + choice.kind))
        choice.paths.push_back(module.path);
    }
    if (choice.paths.size() > 1) kinds.push_back(std::move(choice));
  }
  return kinds;
}

// Then the one module at fault would cure these steps, and its neighbour fail on another batch.
bool has_another_near_overflow(const ModuleChoice& kind, const Site& site,
                               const Evidence& evidence) {
  return std::ranges::any_of(evidence.headroom.closest, [&](const Margin& margin) {
    const std::string path = margin.site.path();
    return margin.bits < narrow_margin_bits && margin.site.phase == site.phase &&
           !is_within(path, site.path()) && std::ranges::count(kind.paths, path) != 0;
  });
}

Paths stretch_that_cures(const ModuleTree& tree, Screen& screen, const Evidence& evidence,
                         int steps) {
  const int size = tree.size();
  if (!screen.passes(tree.stretch(0, size))) return {};
  const int end = bisect(1, size, [&](int n) { return screen.passes(tree.stretch(0, n)); });
  const int begin =
      end - bisect(1, end, [&](int n) { return screen.passes(tree.stretch(end - n, end)); });
  // Later steps may need more than the first one that failed. Whole runs are dear, so the stretch
  // then grows by a thirty-second of the model at a time.
  const int unit = std::max(1, size / 32);
  const auto grown = [&](int units) {
    int last = std::min(size, end + units * unit);
    // A layer in fp32 hands fp32 on, so the op at fault may lie in the cheap module after it.
    if (last < size && work_in(tree.stretch(last, last + 1).at(0), evidence) == 0) ++last;
    return tree.stretch(std::max(0, begin - units * unit), last);
  };
  Paths fewest = pruned(grown(0), evidence, screen.steps(),
                        [&](const Paths& paths) { return screen.passes(paths); });
  if (screen.cures({fewest})) return fewest;

  int too_few = -1;
  int enough = 0;
  for (; !screen.cures({grown(enough)}); enough = 2 * enough + 1) {
    if (enough * unit >= std::max(begin, size - end)) return {};
    too_few = enough;
  }
  enough = bisect(too_few + 1, enough, [&](int units) { return screen.cures({grown(units)}); });
  return pruned(grown(enough), evidence, steps,
                [&](const Paths& paths) { return screen.cures({paths}); });
}

}  // namespace

std::vector<std::string> patterns_for(const ModuleChoice& choice, const TrainingLoop& loop) {
  if (choice.kind.empty()) return choice.paths;
  if (!loop.watch_options.names_models) return {"*." + choice.kind};
  const std::string model = choice.paths[0].substr(0, choice.paths[0].find('.') + 1);
  Paths patterns{model + "*." + choice.kind};
  if (std::ranges::count(choice.paths, model + choice.kind) != 0) {
    patterns.push_back(model + choice.kind);
  }
  return patterns;
}

Settings keeping_in_fp32(const ModuleChoice& choice, Trials& trials) {
  Settings own = trials.loop().settings;
  const Wish wish{.kind = "fp32_modules", .modules = patterns_for(choice, trials.loop())};
  // The patches differ only in where the call stands, and a wrong place raises.
  for (const Settings& settings : trials.patched(wish, own)) {
    const Trial* const trial = trials.whole(settings);
    if (trial != nullptr && (!trial->trace.error || trial->fault)) return settings;
  }
  own.fp32_modules = choice.paths;
  return own;
}

ModuleChoice modules_that_cure(const Evidence& evidence, const std::optional<Fault>& fault,
                               Trials& trials) {
  const ModuleTree tree(evidence.modules);
  Screen screen(evidence, fault, trials);
  if (fault && tree.has(fault->site.path())) {
    const std::vector<ModuleChoice> kinds = kinds_near(fault->site, evidence);
    for (const ModuleChoice& kind : kinds) {
      if (has_another_near_overflow(kind, fault->site, evidence) && screen.cures(kind)) {
        return kind;
      }
    }
    if (screen.cures({.paths = {fault->site.path()}})) return {.paths = {fault->site.path()}};
    for (const ModuleChoice& kind : kinds) {
      if (screen.cures(kind)) return kind;
    }
  }
  return {.paths = stretch_that_cures(tree, screen, evidence, trials.whole_steps())};
}

std::optional<double> multiply_add_share(const std::vector<std::string>& chosen,
                                         const Settings& settings, const Evidence& evidence,
                                         Trials& trials) {
  const Trial* const trial =
      trials.loop().propose ? trials.whole(settings) : trials.run_watched(settings, 1);
  if (trial == nullptr) return std::nullopt;

  std::set<std::string> were_low;
  for (const ModuleWork& module : evidence.modules) {
    if (module.in_low_precision > 0) were_low.insert(module.path);
  }
  double in_fp32 = 0;
  double total = 0;
  for (const ModuleWork& module : trial->modules) {
    const bool is_chosen = std::ranges::any_of(
        chosen, [&](const auto& outer) { return is_within(module.path, outer); });
    if (is_chosen || (were_low.contains(module.path) && module.in_low_precision == 0))
      in_fp32 += module.multiply_adds;
    total += module.multiply_adds;
  }
  if (total == 0) return std::nullopt;
  return in_fp32 / total;
}

}  // namespace amp_regress
