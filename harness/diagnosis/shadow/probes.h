// Knows the ops at which a rounding may do harm that no gradient shows, and sets a gauge on each.
#pragma once

#include "harness/diagnosis/shadow/gauges.h"

namespace amp_regress {

class Probes {
 public:
  Probes(const SiteTracker& sites, CodePlaces& places, const Ledger& ledger, Twins& twins,
         Gauges& gauges)
      : sites_(sites), places_(places), ledger_(ledger), twins_(twins), gauges_(gauges) {}

  /// For a forward op that reads no twin, so that a network in fp32 does not pass for data.
  void note_exact(const WideOp& op);

  /// For an op that reads a twin.
  void gauge_inputs(const ObservedOp& observed, WideOp& op, Stage stage);

  /// For a forward op whose result has got its twin. `inputs` are as the op found them.
  void gauge_result(const ObservedOp& observed, const WideOp& op, const std::vector<Source>& inputs,
                    Stage stage);

 private:
  [[nodiscard]] bool casts_data(const WideOp& op);
  [[nodiscard]] bool subtracts_evaluations(const WideOp& op);

  const SiteTracker& sites_;
  CodePlaces& places_;
  const Ledger& ledger_;
  Twins& twins_;
  Gauges& gauges_;
  ByMemory<bool> exact_activations_;
};

}  // namespace amp_regress
