#include "runtime/models/families/families.h"

namespace lockstep::families {

std::vector<Family> with_state() { return {}; }

}  // namespace lockstep::families
