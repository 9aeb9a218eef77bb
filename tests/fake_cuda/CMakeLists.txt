# The stand-in stays in this folder of the build, where only a program that links it can find it.
add_library(fake_cuda SHARED fake_device.c fake_kernels.c)
target_link_libraries(fake_cuda PRIVATE tercel_settings)
target_compile_definitions(fake_cuda PRIVATE _POSIX_C_SOURCE=200809L)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_library(fake_assembler SHARED fake_assembler.c)
set_target_properties(fake_assembler PROPERTIES OUTPUT_NAME nvidia-ptxjitcompiler SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/assembler)

if(TARGET tercel_ep)
  add_library(fake_provider MODULE fake_provider.c)
  target_include_directories(fake_provider SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
  target_compile_definitions(fake_provider PRIVATE PLUGIN_PATH="$<TARGET_FILE:tercel_ep>")
  target_link_libraries(fake_provider PRIVATE tercel_settings fake_cuda ${CMAKE_DL_LIBS})
  set_target_properties(fake_provider PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endif()

foreach(name test_cuda_device test_cuda_session)
  add_executable(${name} ${name}.c)
  target_include_directories(${name} PRIVATE ../unit)
  target_compile_definitions(${name} PRIVATE _POSIX_C_SOURCE=200809L)
  target_link_libraries(${name} PRIVATE tercel_checked fake_cuda)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# Older headers name other symbols for some functions.
find_path(TERCEL_CUDA_INCLUDE cuda.h HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES include)
if(TERCEL_CUDA_INCLUDE)
  file(STRINGS ${TERCEL_CUDA_INCLUDE}/cuda.h is_cuda_13 REGEX "^#define CUDA_VERSION 13")
endif()
if(is_cuda_13)
  add_executable(test_cuda_declarations test_cuda_declarations.c)
  target_include_directories(test_cuda_declarations PRIVATE ../unit)
  target_include_directories(test_cuda_declarations SYSTEM PRIVATE ${TERCEL_CUDA_INCLUDE})
  target_link_libraries(test_cuda_declarations PRIVATE tercel_checked)
  add_test(NAME test_cuda_declarations COMMAND test_cuda_declarations)
else()
  message(STATUS "No cuda.h of CUDA 13: the driver's declarations will not be checked against it")
endif()
