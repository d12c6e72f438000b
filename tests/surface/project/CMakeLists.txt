cmake_minimum_required(VERSION 3.13)
project(image C)

add_subdirectory(models/keywords)
add_subdirectory(models/stream)
add_subdirectory(models/digits)
add_executable(image main.c)
target_link_libraries(image PRIVATE keywords stream digits)
