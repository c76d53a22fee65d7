# <lockstep/lockstep.h>
lockstep_part(c
  FOLDERS .
  LINK lockstep_final_outputs lockstep_chat)
# It only copies fields, and compiles sooner so.
target_compile_options(lockstep_c PRIVATE -O1)
target_sources(lockstep PRIVATE $<TARGET_OBJECTS:lockstep_c>)
target_link_libraries(lockstep PRIVATE lockstep_c)
