#pragma once

#include "api.h"

namespace qrepack::cpu {

// Asks for huge pages behind a buffer that is about to be filled. Faulting in fresh small pages costs more than
// repacking into them. Only a hint: it does nothing where the system has no such advice or refuses it.
void prefer_huge_pages(Buffer buffer);

}  // namespace qrepack::cpu
