# docs/c.md says how to build this.
cmake_minimum_required(VERSION 3.20)
project(mlir_client LANGUAGES C CXX)

find_package(MLIR REQUIRED CONFIG)
find_package(tensor_arena REQUIRED CONFIG)

add_executable(mlir_client main.cpp)
target_compile_features(mlir_client PRIVATE cxx_std_17)
target_compile_options(mlir_client PRIVATE -Wall -Wextra)
target_include_directories(mlir_client SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS})
target_link_libraries(mlir_client PRIVATE MLIR LLVM tensor_arena::tensor_arena)
