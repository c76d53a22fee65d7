find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

lockstep_part(openai
  SOURCES answer_form.cc call.cc dialect.cc model.cc output_collector.cc prompt.cc queries.cc
          reply.cc reply_budget.cc reply_writer.cc request.cc routed_experts.cc text_offsets.cc
  LINK lockstep lockstep_core OpenSSL::Crypto PkgConfig::xxhash)
