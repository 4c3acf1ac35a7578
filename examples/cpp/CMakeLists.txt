cmake_minimum_required(VERSION 3.25)
project(StarlingExamples LANGUAGES CXX)

find_package(Starling REQUIRED)

add_executable(training_loop training_loop.cpp)
target_link_libraries(training_loop PRIVATE Starling::torch)

add_executable(gossip_service gossip_service.cpp)
target_link_libraries(gossip_service PRIVATE Starling::starling)

add_executable(drop_longest_test drop_longest_test.cpp)
target_link_libraries(drop_longest_test PRIVATE Starling::testing)
