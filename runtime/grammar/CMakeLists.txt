include(${PROJECT_SOURCE_DIR}/cmake/XGrammar.cmake)

lockstep_part(grammar
  SOURCES automaton.cc call_openings.cc compiler.cc formats.cc json_rules.cc loosening.cc marker.cc
          masks.cc matcher.cc numbers.cc object_keys.cc regex.cc regex_parser.cc rules.cc schema.cc
          schema_keywords.cc shape.cc spelling.cc vocabulary.cc
  LINK lockstep_text PkgConfig::utf8proc)
target_link_libraries(lockstep_grammar PRIVATE lockstep_xgrammar)
