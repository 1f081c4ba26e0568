#include "python/binding/python_frames.h"

#include <frameobject.h>

#include <bit>
#include <cstdint>
#include <map>
#include <set>
#include <string_view>
#include <unordered_map>

#include "harness/dispatch/kernel_body.h"

namespace py = pybind11;

namespace amp_regress {
namespace {

enum class Owner : std::uint8_t { hidden, library, user };

struct SourceFile {
  std::string_view name;
  Owner owner;
};

// Guarded by the GIL. It is never destroyed, since Python has ended by then.
struct KnownFiles {
  py::object owner_of;
  std::set<std::string> names;
  /// By the string object that all code of one file shares, which is kept alive.
  std::unordered_map<PyObject*, SourceFile> files;
  py::object visit;
  std::map<std::pair<const char*, int>, unsigned> sightings;
};

KnownFiles& known_files() {
  static auto* const known = new KnownFiles;
  return *known;
}

SourceFile file_of(PyFrameObject* frame) {
  KnownFiles& known = known_files();
  const auto code =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const py::handle name = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
  if (const auto found = known.files.find(name.ptr()); found != known.files.end())
    return found->second;
  const auto owner = known.owner_of(name).cast<std::string>();
  const auto text = name.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
  return known.files[name.inc_ref().ptr()] = {lasting_line(text, 0).file,
                                              owner == "user"      ? Owner::user
                                              : owner == "library" ? Owner::library
                                                                   : Owner::hidden};
}

void note_sighting(const SourceLine& line, const py::object& frame) {
  KnownFiles& known = known_files();
  if (known.visit && std::has_single_bit(++known.sightings[{line.file.data(), line.line}])) {
    known.visit(frame);
  }
}

CallSite current_call_site() {
  const py::gil_scoped_acquire gil;
  CallSite site;
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held) {
    auto* const frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    const auto [file, owner] = file_of(frame);
    const bool is_first = owner != Owner::hidden && site.source.file.empty();
    if (is_first || owner == Owner::user) {
      (is_first ? site.source : site.caller) = SourceLine{file, PyFrame_GetLineNumber(frame)};
    }
    if (is_first) note_sighting(site.source, held);
    // The line of the user's own kernel goes with the line that launched it.
    if (owner == Owner::user && !(is_first && KernelBody::current().is_running)) break;
    held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return site;
}

bool is_inside_backward() {
  const py::gil_scoped_acquire gil;
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; held && !held.is_none(); held = held.attr("f_back")) {
    if (file_of(reinterpret_cast<PyFrameObject*>(held.ptr())).owner != Owner::hidden) return true;
    if (held.attr("f_code").attr("co_name").cast<std::string>() == "_engine_run_backward") break;
  }
  return false;
}

// By way of linecache, which also knows a notebook's cells.
std::string text_of_line(const SourceLine& source) {
  const py::gil_scoped_acquire gil;
  return py::module_::import("linecache")
      .attr("getline")(source.file, source.line)
      .attr("strip")()
      .cast<std::string>();
}

}  // namespace

void read_python_frames(const py::function& owner_of) {
  known_files().owner_of = owner_of;
  source_reader() = {.current = current_call_site,
                     .is_inside_backward = is_inside_backward,
                     .text_of = text_of_line};
}

void visit_frames(const py::object& visit) {
  known_files().visit = visit.is_none() ? py::object() : visit;
  known_files().sightings.clear();
}

SourceLine lasting_line(const std::string& file, int line) {
  return {*known_files().names.insert(file).first, line};
}

}  // namespace amp_regress
