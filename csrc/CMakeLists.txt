# libtensor_arena, shared and static, and the operators for onnxruntime. See docs/c.md.
cmake_minimum_required(VERSION 3.16)

file(STRINGS include/tensor_arena.h version REGEX "^#define TARENA_VERSION_[A-Z]+ [0-9]+$")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version "." version)
project(tensor_arena VERSION ${version} LANGUAGES C
        DESCRIPTION "A memory manager for the large constants of tensor compilers")

option(TARENA_PLAIN_POSIX "Use the plain POSIX back end on Linux too" OFF)
if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(tensor_arena_objects OBJECT library.c)
set_target_properties(tensor_arena_objects PROPERTIES
  C_STANDARD 11 C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
target_include_directories(tensor_arena_objects PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(tensor_arena_objects PRIVATE -Wall -Wextra -pthread)
target_compile_definitions(tensor_arena_objects PRIVATE
  $<$<CONFIG:Debug>:TARENA_DEBUG> $<$<BOOL:${TARENA_PLAIN_POSIX}>:TARENA_PLAIN_POSIX>)

add_library(tensor_arena SHARED $<TARGET_OBJECTS:tensor_arena_objects>)
add_library(tensor_arena_static STATIC $<TARGET_OBJECTS:tensor_arena_objects>)
set_target_properties(tensor_arena PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
# A thread's exit and a view's deleter call into the library, so dlclose must not unmap it.
target_link_options(tensor_arena PRIVATE $<$<NOT:$<PLATFORM_ID:Darwin>>:LINKER:-z,nodelete>)

foreach(library tensor_arena tensor_arena_static)
  add_library(tensor_arena::${library} ALIAS ${library})
  set_target_properties(${library} PROPERTIES OUTPUT_NAME tensor_arena LINKER_LANGUAGE C)
  target_link_libraries(${library} PRIVATE -pthread)
  target_include_directories(${library} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()

file(GLOB operator_sources CONFIGURE_DEPENDS ort/*.c linear/*.c)
add_library(tensor_arena_ops SHARED ${operator_sources})
set_target_properties(tensor_arena_ops PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_include_directories(tensor_arena_ops PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(tensor_arena_ops PRIVATE -Wall -Wextra -pthread -ffp-contract=off)
target_link_libraries(tensor_arena_ops PRIVATE -pthread m)
# Its list of operators is made once, and would be made and lost again after each dlclose.
target_link_options(tensor_arena_ops PRIVATE $<$<NOT:$<PLATFORM_ID:Darwin>>:LINKER:-z,nodelete>)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tensor_arena)
write_basic_package_version_file(tensor_arena-config-version.cmake COMPATIBILITY AnyNewerVersion)

# The pkg-config file finds the rest from its own place, so the installed tree can move.
file(RELATIVE_PATH includedir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(tensor-arena.pc.in tensor-arena.pc @ONLY)

install(TARGETS tensor_arena tensor_arena_static tensor_arena_ops EXPORT tensor_arena)
install(EXPORT tensor_arena NAMESPACE tensor_arena:: FILE tensor_arena-config.cmake
        DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/tensor_arena-config-version.cmake DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/tensor-arena.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES include/tensor_arena.h include/tensor_arena_dlpack.h TYPE INCLUDE)
