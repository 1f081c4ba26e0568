// Prints the scenarios' definitions as JSON, for test_catalogue.py to hold the docs to.
#include <iostream>

#include "harness/io/json_writer.h"
#include "harness/suite/cells.h"

int main() {
  using namespace amp_regress;
  Json scenarios = Json::object();
  for (const Scenario& scenario : registered_scenarios()) {
    Json guards = Json::object();
    for (const Guard& guard : scenario.guards) {
      guards[guard.name] = {{"change", guard.change}, {"pytorch", guard.pytorch}};
    }
    Json cells = Json::object();
    for (const Profile& profile : profiles()) {
      for (const Cell& cell : cells_of(scenario, emulated_gpu(profile))) {
        if (skip_reason(cell).empty()) cells[cell.name().id()] = name_of(scenario.expect(cell));
      }
    }
    scenarios[scenario.name] = {{"source", scenario.source}, {"guards", guards}, {"cells", cells}};
  }
  std::cout << compact_text(scenarios) << '\n';
}
