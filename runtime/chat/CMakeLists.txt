lockstep_part(chat
  SOURCES call_parser.cc chat.cc fitting.cc messages.cc prompt.cc
          reasoning_parser.cc template_traits.cc tools.cc
  LINK lockstep_calls lockstep_text)
