lockstep_part(front
  SOURCES admin_relay.cc children.cc dispatcher.cc front.cc passage.cc
  LINK lockstep_load lockstep_server)
