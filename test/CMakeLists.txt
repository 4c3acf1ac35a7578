find_package(Catch2 REQUIRED)
configure_file(.clang-tidy .clang-tidy COPYONLY) # The joined sources are in the build folder.

add_library(starling_test_support STATIC support/fixture.cpp support/vectors.cpp)
starling_expose_headers(starling_test_support)
target_link_libraries(starling_test_support
  PUBLIC Starling::actors Catch2::Catch2WithMain nlohmann_json::nlohmann_json)
set_source_files_properties(support/vectors.cpp PROPERTIES
  COMPILE_DEFINITIONS STARLING_DEFAULT_VECTORS="${PROJECT_SOURCE_DIR}/../shared/vectors")

# It only ends a hang. Under the sanitizers, the simulations take about nine times as long.
if(CMAKE_BUILD_TYPE STREQUAL "Release")
  set(seconds_for_a_part 900)
else()
  set(seconds_for_a_part 3600)
endif()

# Builds FOLDER_test from the named files in FOLDER.
function(starling_test folder)
  list(TRANSFORM ARGN PREPEND ${folder}/)
  list(TRANSFORM ARGN APPEND _test.cpp)
  add_executable(${folder}_test ${ARGN})
  target_link_libraries(${folder}_test PRIVATE starling_test_support)
  set_target_properties(${folder}_test PROPERTIES UNITY_BUILD ${STARLING_UNITY} UNITY_BUILD_BATCH_SIZE 6)
  target_compile_options(${folder}_test PRIVATE $<$<CONFIG:Release>:-O1>
    $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  # In two parts, which can run at once.
  add_test(NAME ${folder} COMMAND ${folder}_test --filenames-as-tags "~[cuda]~[vectors]~[full]~[#gossip_test]")
  set_tests_properties(${folder} PROPERTIES TIMEOUT ${seconds_for_a_part})
  if(${folder}/gossip_test.cpp IN_LIST ARGN)
    add_test(NAME ${folder}.gossip COMMAND ${folder}_test --filenames-as-tags "~[cuda][#gossip_test]")
    set_tests_properties(${folder}.gossip PROPERTIES TIMEOUT ${seconds_for_a_part})
  endif()
endfunction()

# The cases with this tag need something that a machine may lack, and are then reported as skipped.
function(starling_optional_test folder tag)
  add_test(NAME ${folder}.${tag} COMMAND ${folder}_test "[${tag}]")
  set_tests_properties(${folder}.${tag} PROPERTIES
    LABELS ${tag} TIMEOUT 600 SKIP_REGULAR_EXPRESSION "SKIPPED: ")
endfunction()

starling_test(kernels kernels packing rows sketch sparse)
starling_test(config cluster_file)
starling_test(actors aggregator attack compression robust_aggregation federated feedback gossip gossip_vectors
  median_session
  robust_vectors
  pipeline rules serialization server transfer vectors worker)
starling_test(runtime attacks checkpoint compression_vectors data endpoint failover frames gossip learner
  limits loss_trend pairs reference scenarios simulation)
starling_test(library extensions loop node stepping training)
target_compile_definitions(runtime_test PRIVATE
  STARLING_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures" STARLING_DOCS="${PROJECT_SOURCE_DIR}/docs")
# It includes LibTorch, which must come before Catch2.
set_source_files_properties(runtime/learner_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(kernels_test PRIVATE hwy::hwy)
target_link_libraries(runtime_test PRIVATE Starling::runtime LibTorch ZLIB::ZLIB)
# The library's objects, since the support has the actors too. cluster.installed runs libstarling.so.
target_link_libraries(library_test PRIVATE $<TARGET_OBJECTS:starling_library> Starling::runtime LibTorch)
add_dependencies(library_test starling_library)
starling_optional_test(kernels cuda)
starling_optional_test(actors cuda)
starling_optional_test(runtime cuda)
starling_optional_test(actors vectors)
starling_optional_test(runtime vectors)

# Only so that the linter knows how to read them. cluster.installed builds them.
file(GLOB examples CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/examples/cpp/*.cpp)
add_library(starling_examples OBJECT EXCLUDE_FROM_ALL ${examples})
target_link_libraries(starling_examples PRIVATE starling_library CAF::io LibTorch)

add_test(NAME runtime.full COMMAND runtime_test "[full]" CONFIGURATIONS full)

file(GLOB cluster_tests CONFIGURE_DEPENDS cluster/test_*.py)
if(STARLING_MODULE) # As one, since importing PyTorch takes longer than most of its tests.
  list(APPEND cluster_tests ${CMAKE_CURRENT_SOURCE_DIR}/cluster/python)
endif()
foreach(script ${cluster_tests})
  string(REGEX REPLACE ".*/(test_)?([a-z_]+)(\\.py)?$" "cluster.\\2" name ${script})
  add_test(NAME ${name} COMMAND ${STARLING_PYTHON} -m pytest ${script}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES LABELS cluster TIMEOUT 1800
    SKIP_REGULAR_EXPRESSION "=+ [0-9]+ skipped"
    ENVIRONMENT "STARLING=$<TARGET_FILE:starling>;PYTHONPATH=${PROJECT_SOURCE_DIR}/.tools/test:${PROJECT_BINARY_DIR}/site;PYTHONDONTWRITEBYTECODE=;PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/pycache")
endforeach()
# The longest start first, or one core would idle at the end.
set_tests_properties(runtime runtime.gossip cluster.failover cluster.gossip cluster.nodes cluster.run
  PROPERTIES COST 1)
if(STARLING_MODULE)
  set_tests_properties(cluster.python PROPERTIES COST 2)
endif()
# Its trainers take every core, and OpenMP's threads crawl when they must share one.
set_tests_properties(cluster.accuracy PROPERTIES RUN_SERIAL ON)
