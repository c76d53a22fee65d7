lockstep_part(openai
  SOURCES answer_form.cc call.cc dialect.cc model.cc output_collector.cc prompt.cc queries.cc
          reply.cc reply_budget.cc reply_writer.cc request.cc text_offsets.cc
  LINK lockstep lockstep_core PkgConfig::xxhash)
