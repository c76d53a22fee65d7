lockstep_part(kvcache
  SOURCES block_allocator.cc block_pool.cc cache_groups.cc prefix_index.cc
  LINK lockstep_core PkgConfig::xxhash)
