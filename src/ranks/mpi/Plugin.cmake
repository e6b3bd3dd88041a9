# The program looks for the plug-in beside itself, as in the build folder, and where it is installed.
set(plugin_file temper-mpi.so)
set(plugin_folder ${CMAKE_INSTALL_LIBDIR}/temper)
file(RELATIVE_PATH from_program ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/temper)
set_property(SOURCE ranks/launcher.cpp PROPERTY COMPILE_DEFINITIONS TEMPER_MPI_FILE="${plugin_file}"
                                          TEMPER_MPI_FOLDER="${from_program}")

find_package(MPI 3.0 QUIET COMPONENTS C)
if(NOT MPI_FOUND)
  message(STATUS "MPI is not installed: the plug-in for `mpirun` is left out.")
  return()
endif()
add_library(temper_mpi MODULE ranks/mpi/plugin.cpp)
target_include_directories(temper_mpi PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(temper_mpi PRIVATE MPI::MPI_C)
set_target_properties(temper_mpi PROPERTIES PREFIX "" SUFFIX "" OUTPUT_NAME ${plugin_file}
                                            LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                                            INSTALL_RPATH_USE_LINK_PATH ON)
add_dependencies(temper_loops temper_mpi)
install(TARGETS temper_mpi LIBRARY DESTINATION ${plugin_folder} COMPONENT mpi)
