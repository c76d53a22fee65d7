#include "runtime/models/families/families.h"

namespace lockstep::families {

std::vector<Family> with_experts() { return {}; }

}  // namespace lockstep::families
