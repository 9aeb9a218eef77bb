# Sets TERCEL_VERSION from the macros of tercel.h, which is the one place that states it.
set(header ${CMAKE_CURRENT_LIST_DIR}/../include/tercel.h)
file(STRINGS ${header} lines REGEX "^#define TERCEL_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
list(JOIN numbers . TERCEL_VERSION)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
