# The plugin for ONNX Runtime. It is built where that project's headers are found, and never links its library.
set(ONNXRUNTIME_ROOT ${PROJECT_SOURCE_DIR}/.tools/onnxruntime CACHE PATH "Holds ONNX Runtime's headers, 1.24 or later")
macro(find_onnxruntime)
  find_path(ONNXRUNTIME_INCLUDE onnxruntime_ep_c_api.h PATHS ${ARGN} NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
            PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session)
endmacro()

find_onnxruntime(${ONNXRUNTIME_ROOT})
if(SKBUILD AND NOT ONNXRUNTIME_INCLUDE)
  execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/fetch_conda.py onnxruntime
                          ${PROJECT_BINARY_DIR}/onnxruntime TIMEOUT 300)
  find_onnxruntime(${PROJECT_BINARY_DIR}/onnxruntime)
endif()
if(NOT ONNXRUNTIME_INCLUDE)
  message(STATUS "No headers of ONNX Runtime: its plugin is left out (`make plugin` fetches them)")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(tercel_ep MODULE ${sources})
target_include_directories(tercel_ep SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
target_link_libraries(tercel_ep PRIVATE tercel tercel_util)
set_target_properties(tercel_ep PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(products tercel_ep)
add_subdirectory(capi)
