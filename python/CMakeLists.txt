# The package's piece of C. It is handed its functions at run time, so it links neither CPython nor the library.
add_library(tercel_python SHARED native/run.c)
target_include_directories(tercel_python PRIVATE ${PROJECT_SOURCE_DIR}/include)
set_target_properties(tercel_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                               RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(products tercel_python)
