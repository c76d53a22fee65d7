lockstep_test(kvcache
  SOURCES block_allocator_test.cc cache_groups_test.cc
  LINK lockstep_kvcache rapidcheck)
