find_package(Boost 1.81 REQUIRED CONFIG)
find_package(OpenSSL 3 REQUIRED COMPONENTS SSL)

lockstep_part(server
  SOURCES access.cc admin.cc api.cc connection.cc exchanges.cc http.cc http_server.cc
          kv_transfer.cc kv_transfer_config.cc metrics_server.cc relay.cc serve.cc stop_signals.cc
          stream.cc
  LINK lockstep_dialects lockstep_dashboard lockstep_load Boost::headers OpenSSL::SSL)
# g++ 12 takes Asio's recycling of coroutine frames for a mismatched delete.
target_compile_options(lockstep_server PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-mismatched-new-delete>)
