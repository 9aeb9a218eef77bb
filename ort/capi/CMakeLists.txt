# The stand-in for ONNX Runtime's library. It has a folder of its own, so that only programs sent there load it.
# onnxruntime-genai looks for it in a folder named capi.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_custom_command(OUTPUT functions.h
                   COMMAND ${CMAKE_COMMAND} -DHEADERS=${ONNXRUNTIME_INCLUDE} -P ${CMAKE_CURRENT_SOURCE_DIR}/functions.cmake
                   DEPENDS functions.cmake ${sources} ${ONNXRUNTIME_INCLUDE}/onnxruntime_c_api.h)
add_custom_target(tercel_compat_table DEPENDS functions.h) # the linter needs it too
add_library(tercel_compat SHARED ${sources} ../devices.c ../graph.c ../memory.c ../option_names.c ../paths.c
                                 ../task.c)
add_dependencies(tercel_compat tercel_compat_table)
target_include_directories(tercel_compat PRIVATE .. ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(tercel_compat SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
target_compile_options(tercel_compat PRIVATE -Wmissing-prototypes) # finds a function whose name is not in the header
target_link_libraries(tercel_compat PRIVATE tercel tercel_util Threads::Threads)
set_target_properties(tercel_compat PROPERTIES OUTPUT_NAME onnxruntime SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standin/capi
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standin/capi)
add_dependencies(products tercel_compat)

if(WIN32)
  set_target_properties(tercel_compat PROPERTIES PREFIX "")
  target_link_options(tercel_compat PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/exports.def)
elseif(NOT APPLE)
  # A linked program asks for its release as a symbol version. The loader wants that version defined, and then accepts
  # a symbol that has none. The library stays loaded, since it registers a function for the process's exit.
  set(versions "")
  foreach(minor RANGE 40)
    foreach(patch RANGE 5)
      string(APPEND versions "VERS_1.${minor}.${patch} {};\n")
    endforeach()
  endforeach()
  file(CONFIGURE OUTPUT versions.map CONTENT "${versions}")
  target_link_options(tercel_compat PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/versions.map,-z,nodelete)
endif()
