pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)

lockstep_part(text
  SOURCES
    added_tokens.cc bpe.cc byte_level.cc character_map.cc chat_template.cc control_tokens.cc
    decoder.cc detokenizer.cc folder_tokenizer.cc load_tokenizer.cc normalizer.cc pattern.cc
    pipeline.cc pre_tokenizer.cc tiktoken.cc tokenizer_config.cc tokenizer_file.cc unigram.cc
    utf8.cc vocabulary.cc
    jinja/builtins.cc jinja/evaluator.cc jinja/expression_parser.cc jinja/filters.cc
    jinja/lexer.cc jinja/bounds.cc jinja/loop.cc jinja/methods.cc jinja/operators.cc
    jinja/parser.cc jinja/predicates.cc jinja/print.cc jinja/sequence_filters.cc jinja/string_ops.cc
    jinja/template.cc jinja/value.cc
  LINK lockstep_core PkgConfig::PCRE2 PkgConfig::utf8proc)
target_compile_definitions(lockstep_text PRIVATE PCRE2_CODE_UNIT_WIDTH=8)
