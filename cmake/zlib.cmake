# The command reads .npz archives with zlib; the library needs none. This defines the target tercel_zlib.
# A machine without zlib's development files, and a cross build, get Debian's static library in the build folder.
add_library(tercel_zlib INTERFACE)
if(NOT CMAKE_CROSSCOMPILING OR ZLIB_ROOT)
  find_package(ZLIB QUIET)
endif()

if(NOT ZLIB_FOUND)
  set(zlib_folder ${PROJECT_BINARY_DIR}/zlib)
  execute_process(COMMAND ${CMAKE_C_COMPILER} -dumpmachine OUTPUT_VARIABLE triple OUTPUT_STRIP_TRAILING_WHITESPACE)
  execute_process(COMMAND sh ${PROJECT_SOURCE_DIR}/tools/fetch_zlib.sh ${zlib_folder} ${triple} TIMEOUT 120)
  if(EXISTS ${zlib_folder}/libz.a)
    set(ZLIB_INCLUDE_DIR ${zlib_folder})
    set(ZLIB_LIBRARY ${zlib_folder}/libz.a)
    find_package(ZLIB)
  endif()
endif()

if(ZLIB_FOUND)
  target_link_libraries(tercel_zlib INTERFACE ZLIB::ZLIB)
else()
  target_compile_definitions(tercel_zlib INTERFACE TERCEL_WITHOUT_ZLIB)
  message(WARNING "No zlib, so the command will not read compressed .npz files: install it, or set ZLIB_ROOT")
endif()
