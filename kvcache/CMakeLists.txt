pkg_check_modules(zmq REQUIRED IMPORTED_TARGET libzmq>=4.3)

lockstep_part(kvcache_events SOURCES event_publisher.cc LINK lockstep_core PkgConfig::zmq)
lockstep_part(kvcache
  SOURCES block_allocator.cc block_pool.cc cache_groups.cc host_tier.cc prefix_index.cc
  LINK lockstep_core PkgConfig::xxhash)
