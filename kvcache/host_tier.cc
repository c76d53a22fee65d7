#include "kvcache/host_tier.h"

#include <xxhash.h>

#include <algorithm>

namespace lockstep {
namespace {

uint64_t hash_of(const HostTier::Node* parent, const BlockContent& content) {
  const uint64_t before =
      parent ? parent->hash : XXH3_64bits(content.salt.data(), content.salt.size());
  return XXH3_64bits_withSeed(content.tokens.data(), content.tokens.size_bytes(),
                              before ^ content.digest[0] ^ content.group);
}

}  // namespace

HostTier::Node* HostTier::lookup(const Node* parent, const BlockContent& content) const {
  for (auto [next, end] = nodes_.equal_range(hash_of(parent, content)); next != end; ++next) {
    Node& node = *next->second;
    if (!node.forgotten && node.parent == parent && node.group == content.group &&
        node.digest == content.digest && (parent || node.salt == content.salt) &&
        std::ranges::equal(node.tokens, content.tokens)) {
      return &node;
    }
  }
  return nullptr;
}

HostTier::Node* HostTier::find(const Node* parent, const BlockContent& content) const {
  Node* node = lookup(parent, content);
  return node && (node->slot >= 0 || !node->blocks.empty()) ? node : nullptr;
}

void HostTier::enter(BlockId block, const BlockContent& content) {
  Node* parent = content.parent == kNoBlock ? nullptr : by_block_[content.parent];
  Node* node = lookup(parent, content);
  if (!node) {
    const uint64_t hash = hash_of(parent, content);
    auto made =
        std::make_unique<Node>(Node{.parent = parent,
                                    .salt = std::string(parent ? "" : content.salt),
                                    .tokens = {content.tokens.begin(), content.tokens.end()},
                                    .digest = content.digest,
                                    .group = content.group,
                                    .hash = hash});
    node = nodes_.emplace(hash, std::move(made))->second.get();
    if (parent) ++parent->children;
  }
  if (block >= std::ssize(by_block_)) by_block_.resize(block + 1);
  by_block_[block] = node;
  node->blocks.push_back(block);
  free_slot(*node);
}

void HostTier::evict(BlockId block) {
  Node& node = *by_block_[block];
  if (node.blocks.size() == 1) node.slot = take_slot();
  if (node.slot >= 0) {
    node.place = by_age_.insert(by_age_.end(), &node);
    moves_.push_back({block, node.slot, BlockMove::To::host});
    ++stored_;
  }
  leave(block);
}

void HostTier::leave(BlockId block) {
  Node* node = std::exchange(by_block_[block], nullptr);
  if (!node) return;
  std::erase(node->blocks, block);
  prune(node);
}

void HostTier::reserve(Node& node) {
  if (node.place) by_age_.erase(*std::exchange(node.place, std::nullopt));
}

void HostTier::load(const Node& node, BlockId block) {
  moves_.push_back({block, node.slot, BlockMove::To::device});
  ++loaded_;
}

void HostTier::forget(std::string_view salt, std::span<const TokenId> tokens,
                      EmbeddingDigest digest) {
  if (Node* node = lookup(nullptr, {.salt = salt, .tokens = tokens, .digest = digest})) {
    node->forgotten = true;
  }
}

void HostTier::clear() {
  touched_ = 0;
  free_.clear();
  nodes_.clear();
  by_block_.clear();
  by_age_.clear();
}

int HostTier::take_slot() {
  if (free_.empty() && touched_ < slots_) return touched_++;
  if (free_.empty() && !by_age_.empty()) {
    Node* oldest = by_age_.front();
    free_slot(*oldest);
    prune(oldest);
  }
  if (free_.empty()) return -1;
  const int slot = free_.back();
  free_.pop_back();
  return slot;
}

void HostTier::free_slot(Node& node) {
  if (node.slot < 0) return;
  reserve(node);
  free_.push_back(std::exchange(node.slot, -1));
}

void HostTier::prune(Node* node) {
  while (node && node->blocks.empty() && node->slot < 0 && node->children == 0) {
    auto entry = nodes_.equal_range(node->hash).first;
    while (entry->second.get() != node) ++entry;
    node = node->parent;
    nodes_.erase(entry);
    if (node) --node->children;
  }
}

}  // namespace lockstep
