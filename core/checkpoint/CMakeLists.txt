find_package(CURL 7.73 REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

lockstep_part(checkpoint
  SOURCES download.cc hub.cc hub_cache.cc hub_client.cc safetensors.cc weight_files.cc
  LINK lockstep_core CURL::libcurl OpenSSL::Crypto PkgConfig::xxhash)
