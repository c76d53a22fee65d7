include(${PROJECT_SOURCE_DIR}/cmake/XGrammar.cmake)

lockstep_part(grammar
  SOURCES compiler.cc FOLDERS answers ebnf masks regex schema
  LINK lockstep_calls lockstep_text PkgConfig::utf8proc)
target_link_libraries(lockstep_grammar PRIVATE lockstep_xgrammar)
lockstep_use_xgrammar_internals(masks/xgrammar_internals.cc)
