include(${PROJECT_SOURCE_DIR}/cmake/XGrammar.cmake)

lockstep_part(grammar
  SOURCES compiler.cc
          masks/call_openings.cc masks/marker.cc masks/matcher.cc masks/vocabulary.cc
          masks/xgrammar_internals.cc
          regex/automaton.cc regex/regex.cc regex/regex_parser.cc regex/spelling.cc
          schema/formats.cc schema/json_rules.cc schema/loosening.cc schema/numbers.cc
          schema/object_keys.cc schema/rules.cc schema/schema.cc schema/schema_keywords.cc
          schema/shape.cc
  LINK lockstep_text PkgConfig::utf8proc)
target_link_libraries(lockstep_grammar PRIVATE lockstep_xgrammar)
lockstep_use_xgrammar_internals(masks/xgrammar_internals.cc)
