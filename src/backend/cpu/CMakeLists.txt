temper_layer(cpu . USES temper_backend hwy::hwy)
set_source_files_properties(decode.cpp few_rows.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

if(APPLE)
  target_link_libraries(temper_cpu PRIVATE "-framework Accelerate")
elseif(NOT TEMPER_FUZZ)  # no fuzzer links this layer, and their compiler may lack OpenMP
  # oneDNN's own CMake package asks for OpenCL, which we do not use.
  find_path(DNNL_INCLUDE_DIR dnnl.h REQUIRED)
  find_library(DNNL_LIBRARY dnnl REQUIRED)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_include_directories(temper_cpu SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
  target_link_libraries(temper_cpu PRIVATE ${DNNL_LIBRARY} OpenMP::OpenMP_CXX)
endif()
