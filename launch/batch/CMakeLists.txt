lockstep_part(batch
  SOURCES input.cc line_reader.cc output.cc record.cc run.cc
  LINK lockstep lockstep_core lockstep_dialects PkgConfig::xxhash)
