# What building and running need, for systems whose own packages are too old or that have no apt.
name: lockstep
channels: [conda-forge]
dependencies:
  - c-compiler
  - cxx-compiler
  - cmake
  - ninja
  - pkg-config
  - pip
  - openmpi
  - cli11
  - fmt
  - libboost-devel
  - libcurl
  - libhwy
  - libiconv
  - libutf8proc
  - nlohmann_json
  - openssl
  - pcre2
  - prometheus-cpp
  - xxhash
  - yaml-cpp
  - zeromq
  - zlib
