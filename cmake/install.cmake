# What `cmake --install` and the wheel hold. Either can be moved: its files find each other by relative paths.
if(TARGET tercel_ep)
  set(plugin tercel_ep)
endif()

if(SKBUILD)
  # A wheel holds no links, so the library keeps its plain name there.
  set_target_properties(tercel_cli ${plugin} PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS tercel tercel_cli tercel_python ${plugin} LIBRARY DESTINATION tercel RUNTIME DESTINATION tercel)
  install(FILES include/tercel.h DESTINATION tercel/include)
  if(plugin AND WIN32)
    install(FILES $<TARGET_FILE:tercel_compat> $<TARGET_FILE:tercel> DESTINATION tercel/standin/capi)
  elseif(plugin)
    # Programs ask for the stand-in by either name, so each is a copy.
    set_target_properties(tercel_compat PROPERTIES INSTALL_RPATH "$ORIGIN/../.." BUILD_WITH_INSTALL_RPATH ON)
    foreach(name libonnxruntime${CMAKE_SHARED_LIBRARY_SUFFIX} libonnxruntime${CMAKE_SHARED_LIBRARY_SUFFIX}.1)
      install(PROGRAMS $<TARGET_FILE:tercel_compat> DESTINATION tercel/standin/capi RENAME ${name})
    endforeach()
  endif()
  return()
endif()

# The ABI only grows within a major version, 0 included: see tercel.h. The soname and the CMake package both say so.
set_target_properties(tercel PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(tercel_cli ${plugin} PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
install(TARGETS tercel EXPORT tercel INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS tercel_cli ${plugin} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(FILES include/tercel.h TYPE INCLUDE)
if(plugin)
  # The stand-in for ONNX Runtime's library stays off the loader's search path.
  set_target_properties(tercel_compat PROPERTIES INSTALL_RPATH "$ORIGIN/../..")
  install(TARGETS tercel_compat DESTINATION ${CMAKE_INSTALL_LIBDIR}/standin/capi)
endif()

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tercel)
install(EXPORT tercel FILE tercel-config.cmake NAMESPACE tercel:: DESTINATION ${package_folder})
write_basic_package_version_file(tercel-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tercel-config-version.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH pc_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(cmake/tercel.pc.in tercel.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tercel.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
