#pragma once

#include <string>

#include "harness/sandbox/store.h"

// The scratch folder holds a tree of copies. A folder in that tree is complete: each entry that has
// not been copied is a placeholder, which is a marked symbolic link to the real entry. Listing,
// deleting and renaming are therefore the kernel's own operations on the tree.
//
// A slot is the path of an entry in the tree. Functions return zero or an error number.
namespace amp_regress::sandbox {

enum class Files { leave, copy };

/// /dev/shm has a tree of its own, in memory.
std::string slot_of(const std::string& seen);

int add_placeholder(const std::string& origin, const std::string& slot);

/// Returns the real path that a link's target stands for, or nothing if it is no placeholder.
std::string origin_in(const std::string& target);

/// Makes the tops of both trees, unless another process has done so.
int plant_trees();

/// Replaces a placeholder with a copy of its file, or with a folder of placeholders.
int copy_entry(const std::string& slot, Contents contents = Contents::keep);

/// Does the same for a folder and all the folders below it.
int copy_folders(const std::string& slot, Files files = Files::leave);

/// Does the same for the folders that lead to a path, so that the path has a slot.
int copy_ancestors(const std::string& seen);

/// Some folders can be entered but not listed, such as /home on many clusters. Their placeholders
/// are made on demand by this function, which returns whether it had one to make.
bool add_unlisted(const std::string& slot);

}  // namespace amp_regress::sandbox
