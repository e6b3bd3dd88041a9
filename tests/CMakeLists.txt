find_package(GTest REQUIRED)
find_package(rapidcheck QUIET)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_support PRIVATE TEMPER_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_link_libraries(test_support PUBLIC temper_base GTest::gmock GTest::gtest)
if(rapidcheck_FOUND)
  target_link_libraries(test_support PUBLIC rapidcheck)
else()
  message(WARNING "RapidCheck is not installed: the property tests are left out.")
endif()

add_library(kernel_list STATIC kernel_list/kernel_list.cpp)
target_include_directories(kernel_list PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kernel_list PUBLIC temper_gpu temper_check temper_cpu)

# temper_test(FOLDER targets...): the program FOLDER_test, from the folder's sources. Test code is not
# optimised, which halves the time that the build takes.
function(temper_test folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return() # SCAFFOLD
  endif()
  add_executable(${folder}_test ${sources})
  target_compile_options(${folder}_test PRIVATE -O0)
  target_link_libraries(${folder}_test PRIVATE test_support ${ARGN})
  add_test(NAME ${folder} COMMAND ${folder}_test)
endfunction()

temper_test(base)
temper_test(formats temper_formats)
temper_test(hub temper_hub)
temper_test(jinja temper_jinja)
temper_test(tokenizer temper_tokenizer)
temper_test(text temper_text)
temper_test(backend temper_cpu temper_check)
set_source_files_properties(backend/reference_backend.cpp PROPERTIES COMPILE_OPTIONS -O2) # it does real work
temper_test(gpu temper_devices)
temper_test(models temper_models temper_devices)
temper_test(data temper_data)
temper_test(infer temper_infer temper_devices)
temper_test(train temper_train temper_infer temper_devices)

foreach(folder emulation msl compilers)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt) # SCAFFOLD
    add_subdirectory(${folder})
  endif()
endforeach()

add_executable(probe probe/probe.cpp)
target_link_libraries(probe PRIVATE temper_train)
