# cmake -S . -B build -Dhalfconv_DIR="$(halfconv --cmake-dir)" && cmake --build build && build/app
cmake_minimum_required(VERSION 3.20)
project(app CXX CUDA)

add_executable(app ../app/main.cpp ../app/scale.cu)
target_include_directories(app PRIVATE ../app/include)
target_compile_definitions(app PRIVATE OFFSET=1.0f)

find_package(halfconv REQUIRED)
halfconv_convert(TARGET app OPTIONS --strict)
