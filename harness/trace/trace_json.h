// A trace as members of a JSON object: the part that trace files and goldens share.
#pragma once

#include "harness/io/json_reader.h"
#include "harness/io/json_writer.h"
#include "harness/trace/trace.h"

namespace amp_regress {

void add_trace(Json& document, const Trace& trace);
Trace read_trace(const JsonReader& document);

}  // namespace amp_regress
