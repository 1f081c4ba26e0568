#pragma once

// A guard is a part that looks at each request and withholds uploads. It vouches for the
// connections that it lets through, which are then neither refused nor recorded.
namespace amp_regress::sandbox {

void vouch_for_process();

/// Holds for this thread, until it is called with zero.
extern "C" [[gnu::visibility("default")]] void amp_regress_vouch(int vouches);

/// Whether a process of the command listens at this TCP address.
extern "C" [[gnu::visibility("default")]] int amp_regress_is_own_server(const char* host, int port);

}  // namespace amp_regress::sandbox
