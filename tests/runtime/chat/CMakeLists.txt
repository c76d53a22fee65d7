lockstep_test(chat SOURCES chat_test.cc LINK lockstep_chat rapidcheck)
