#include "runtime/models/families/families.h"

namespace lockstep::families {

std::vector<Family> with_latents() { return {}; }

}  // namespace lockstep::families
