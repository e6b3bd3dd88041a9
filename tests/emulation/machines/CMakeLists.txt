add_library(host_files SHARED host_files.cpp)
set_target_properties(host_files PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/lib)
add_dependencies(stand_ins host_files)

test_program(machines_test machines_test.cpp USES temper_jobs)

# Each machine has the suite of its name.
foreach(machine sandboxed-mac busy-mac strix-halo strix-halo-old-kernel mi300-partitions dgx-spark wsl-nvidia wsl-amd)
  string(REPLACE - _ suite ${machine})
  emulator_test(${suite} ${machine} machines_test FILTER ${suite}.*)
endforeach()
