# cmake -S examples/bundle_cpp -B build/embed -DCMAKE_PREFIX_PATH=WHERE_ONNXRUNTIME_IS
cmake_minimum_required(VERSION 3.18)
project(embed CXX)

# By file, since not every build of onnxruntime comes with a CMake package.
find_path(ONNXRUNTIME_HEADERS onnxruntime_cxx_api.h REQUIRED
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

add_executable(embed embed.cpp)
target_compile_features(embed PRIVATE cxx_std_17)
target_include_directories(embed SYSTEM PRIVATE ${ONNXRUNTIME_HEADERS})
target_link_libraries(embed PRIVATE ${ONNXRUNTIME_LIBRARY})
# A build such as conda-forge's needs the newer C++ library that lies beside it.
get_filename_component(onnxruntime_folder ${ONNXRUNTIME_LIBRARY} DIRECTORY)
target_link_directories(embed PRIVATE ${onnxruntime_folder})
