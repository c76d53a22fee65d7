#pragma once

// The families that keep a recurrent state, and what they share.

#include "runtime/models/families/families.h"

namespace lockstep::families {

/// A key of the config, and its default.
struct SizeKey {
  const char* key;
  int usual;
};

struct RecurrentKeys {
  SizeKey value_heads;
  SizeKey key_heads;
  SizeKey key_dim;
  SizeKey value_dim;
  SizeKey taps;
  const char* activation;
};

/// The sizes, checked against the kernels' limits.
RecurrentSpec read_recurrent(const Config& config, const RecurrentKeys& keys);
/// A state is kept in blocks whose size the attention layers set. `key` gave the layers' kinds.
void require_attention(const Config& config, const char* key, const ModelSpec& spec);

}  // namespace lockstep::families
