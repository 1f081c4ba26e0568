#pragma once

// Some libraries ask the kernel for files without libc's functions. Those that call syscall() meet
// a hook. Rust libraries, such as safetensors, may have the instruction in their own code: there a
// seccomp filter turns each such place into a signal, whose handler makes the call for them.
namespace amp_regress::sandbox {

/// Starts to redirect these calls, in all the code that is loaded.
void catch_raw_calls();

/// Is called before this thread loads a library.
void expect_new_code();

/// Catches the calls of any code that was loaded since.
void look_at_new_code();

}  // namespace amp_regress::sandbox
