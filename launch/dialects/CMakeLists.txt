lockstep_part(dialects FOLDERS ${CMAKE_CURRENT_SOURCE_DIR} LINK lockstep_openai)
