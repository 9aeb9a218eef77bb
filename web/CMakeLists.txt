# The npm package, as a folder `package` in the build's. `make web` configures this with emcmake.
cmake_minimum_required(VERSION 3.18)
get_filename_component(root ${CMAKE_CURRENT_SOURCE_DIR} DIRECTORY)
include(${root}/cmake/version.cmake)
project(tercel_web VERSION ${TERCEL_VERSION} LANGUAGES C)

option(TERCEL_WERROR "Treat warnings as errors" OFF)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)

# Starting emcc takes longer than compiling most files, so its clang is called directly, with the flags that it names.
execute_process(COMMAND ${CMAKE_C_COMPILER} --cflags OUTPUT_VARIABLE emcc_flags OUTPUT_STRIP_TRAILING_WHITESPACE)
execute_process(COMMAND ${EMSCRIPTEN_ROOT_PATH}/em-config LLVM_ROOT OUTPUT_VARIABLE llvm OUTPUT_STRIP_TRAILING_WHITESPACE)
string(REPLACE <CMAKE_C_COMPILER> "\"${llvm}/clang\" ${emcc_flags}" CMAKE_C_COMPILE_OBJECT "${CMAKE_C_COMPILE_OBJECT}")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${root}/src/*.c)
set(left_out device/dry/.* device/interpreter/.* base/os/.*posix base/os/.*windows device/cuda/.* device/vulkan/.*
             device/webgpu/native emit/ptx/.* emit/spirv/.* engine/disk_cache kir/verify plan/lanes plan/split/.*
             passes/quantized/block_scaled passes/quantized/float8_gemms
             kernels/gemm/loader/copy_quant kernels/detector/.* target/named target/nvidia)
foreach(pattern ${left_out})
  list(FILTER sources EXCLUDE REGEX "/src/${pattern}[.]c$")
endforeach()
# Only the CPU's inner loops are compiled for speed. All else is compiled for size.
set(cpu ${root}/src/device/cpu)
file(GLOB hot_sources ${cpu}/simd/*.c ${root}/src/base/checksum.c)
file(GLOB warm_sources ${cpu}/access.c ${cpu}/evaluator.c ${cpu}/gemm.c ${cpu}/operation.c ${root}/src/base/dtype.c)
set_source_files_properties(${hot_sources} PROPERTIES COMPILE_OPTIONS "-O2;-fno-unroll-loops;-mrelaxed-simd")
set_source_files_properties(${warm_sources} PROPERTIES COMPILE_OPTIONS "-Os;-fno-unroll-loops")

# The module exports the calls that the scripts name.
file(GLOB scripts CONFIGURE_DEPENDS src/*.js)
set(exports _malloc _free __emscripten_stack_restore)
foreach(script ${scripts})
  file(READ ${script} text)
  string(REGEX MATCHALL "tercel_[a-z_]+" names "${text}")
  list(TRANSFORM names PREPEND _)
  list(APPEND exports ${names})
endforeach()
list(REMOVE_DUPLICATES exports)
list(JOIN exports "," exports)

add_executable(tercel ${sources} ${root}/util/proto_writer.c absent.c bridge.c libc.c)
set_target_properties(tercel PROPERTIES SUFFIX .wasm)
target_include_directories(tercel PRIVATE ${root}/include ${root}/src ${root}/util)
target_compile_definitions(tercel PRIVATE TERCEL_BUILDING TERCEL_WEBGPU_ONLY)
target_compile_options(tercel PRIVATE -Oz -flto -msimd128 -matomics -ffp-contract=off -fvisibility=hidden
                                      -Wall -Wextra -Wshadow $<$<BOOL:${TERCEL_WERROR}>:-Werror>)
# With the stack first in memory, its overflow is a trap. A higher -O would run wasm-opt, which tools/finish.mjs does.
target_link_options(tercel PRIVATE -O1 -g2 --no-entry -sEXPORTED_FUNCTIONS=${exports} -sSUPPORT_LONGJMP=0
                    -sALLOW_MEMORY_GROWTH -sMAXIMUM_MEMORY=4GB -sINITIAL_HEAP=1MB -sSTACK_SIZE=2MB -Wl,--stack-first
                    -Wl,--import-memory -Wno-version-check)
# Emscripten's package comes with the C library that has assertions. Building the other would take minutes.
set(libraries c-debug emmalloc compiler_rt standalonewasm-nocatch-memgrow-pure)
list(TRANSFORM libraries PREPEND lib OUTPUT_VARIABLE library_names)
add_custom_command(TARGET tercel PRE_LINK COMMAND ${EMSCRIPTEN_ROOT_PATH}/embuilder build ${library_names})
target_link_libraries(tercel PRIVATE -nodefaultlibs ${libraries})

execute_process(COMMAND ${EMSCRIPTEN_ROOT_PATH}/em-config BINARYEN_ROOT OUTPUT_VARIABLE binaryen
                OUTPUT_STRIP_TRAILING_WHITESPACE)
set(tools ${CMAKE_CURRENT_SOURCE_DIR}/tools)
file(GLOB tool_scripts ${tools}/*.mjs src/streams.js)
add_custom_command(OUTPUT package/src/tercel.wasm DEPENDS tercel ${tool_scripts} VERBATIM
                   COMMAND ${CMAKE_CROSSCOMPILING_EMULATOR} ${tools}/finish.mjs ${binaryen}/bin/wasm-opt
                           $<TARGET_FILE:tercel> package/src/tercel.wasm)
add_custom_target(module ALL DEPENDS package/src/tercel.wasm)

configure_file(package.json.in package/package.json @ONLY)
configure_file(README.md package/README.md COPYONLY)
file(GLOB shipped CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} src/*.d.ts demo/*)
foreach(file ${shipped})
  configure_file(${file} package/${file} COPYONLY)
endforeach()

# The scripts become one, where esbuild is at hand: it comes with the Emscripten that `make web` fetches.
find_program(ESBUILD esbuild)
if(ESBUILD)
  set(staged ${PROJECT_BINARY_DIR}/scripts)
  add_custom_command(OUTPUT package/src/index.js DEPENDS ${scripts} VERBATIM
                     COMMAND ${ESBUILD} ${staged}/index.js --bundle --minify --format=esm --target=es2022
                             --sourcemap --log-level=warning --outfile=package/src/index.js)
  add_custom_target(scripts ALL DEPENDS package/src/index.js)
else()
  set(staged ${PROJECT_BINARY_DIR}/package/src)
endif()
foreach(script ${scripts})
  get_filename_component(name ${script} NAME)
  configure_file(${script} ${staged}/${name} @ONLY)
endforeach()
configure_file(${root}/examples/digits.onnx package/demo/digits.onnx COPYONLY)
