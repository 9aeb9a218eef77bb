# Code that the library and its front ends both need. It depends on neither, and reports failures by return value.
add_library(tercel_util STATIC platform.c proto_writer.c)
target_include_directories(tercel_util PUBLIC .)
target_link_libraries(tercel_util PRIVATE ${CMAKE_DL_LIBS})
