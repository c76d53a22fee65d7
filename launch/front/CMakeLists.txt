lockstep_part(front
  SOURCES children.cc dispatcher.cc front.cc passage.cc
  LINK lockstep_load lockstep_server)
