#pragma once

namespace amp_regress {

/// Goes up whenever a change to the emulation moves a result. Goldens, checkpoints and recordings
/// store it. docs/explanation/goldens.md lists the revisions.
inline constexpr int latest_numerics_revision = 3;

/// That of a file which names none.
inline constexpr int first_numerics_revision = 1;

}  // namespace amp_regress
