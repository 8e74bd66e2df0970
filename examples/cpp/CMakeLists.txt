# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
# anyccl run -n 4 -- build/heat
cmake_minimum_required(VERSION 3.13)
project(heat LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 11)
find_package(anyccl 0.1 REQUIRED)

add_executable(heat heat.cpp)
target_link_libraries(heat PRIVATE anyccl::anyccl)

add_executable(heat-static heat.cpp)
target_link_libraries(heat-static PRIVATE anyccl::static)
