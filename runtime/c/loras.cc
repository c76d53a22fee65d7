#include "runtime/c/loras.h"

namespace lockstep::c {

LoraRequest lora_request(const lockstep_lora* loras, const char* name, size_t index) {
  if (loras == nullptr) return {};
  const lockstep_lora given = read(loras, name, index);
  return {.name = &need(given.name, "an adapter's name"),
          .path = text_or(given.path),
          .id = given.id,
          .load_inplace = given.load_inplace,
          .fingerprint = text_or(given.fingerprint)};
}

const lockstep_lora* describe(const LoraRequest& lora, Store& store) {
  if (lora.name.empty()) return nullptr;
  return store.keep(lockstep_lora{.size = sizeof(lockstep_lora),
                                  .name = store.text(lora.name),
                                  .path = store.text_or_null(lora.path),
                                  .id = lora.id,
                                  .load_inplace = lora.load_inplace,
                                  .fingerprint = store.text_or_null(lora.fingerprint)});
}

const lockstep_lora_info* describe(const std::vector<LoraInfo>& loras, Store& store) {
  std::vector<lockstep_lora_info> list;
  list.reserve(loras.size());
  for (const LoraInfo& lora : loras) {
    list.push_back({.size = sizeof(lockstep_lora_info),
                    .name = store.text(lora.name),
                    .path = store.text(lora.path),
                    .fingerprint = store.text(lora.fingerprint),
                    .id = lora.id,
                    .rank = lora.rank});
  }
  return store.list(std::move(list));
}

}  // namespace lockstep::c
