// Puts a measured error into the words of a finding.
#pragma once

#include <span>
#include <string>

#include "harness/diagnosis/shadow/ledger.h"

namespace amp_regress {

/// "this line", or "this layer" for one that has no line of its own.
std::string origin_in_words(const Site& site, const CodePlaces& places);

/// `shares` are those of the lines to blame, largest first. The kind only names the way in which
/// the error grew. Lines whose digits are missed by different ops get a finding each.
std::vector<Finding> findings_for(Subject subject, std::span<const Share> shares,
                                  const Effect& effect, const CodePlaces& places);

}  // namespace amp_regress
