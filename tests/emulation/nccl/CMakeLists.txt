# nccl_stand_in(TARGET VENDOR FILE_NAME): not a stand_in(), since no cached kernel depends on it.
function(nccl_stand_in target vendor file_name)
  add_library(${target} SHARED nccl.cpp)
  target_link_libraries(${target} PRIVATE temper_emulator emulated_${vendor})
  set_target_properties(${target} PROPERTIES PREFIX "" SUFFIX "" OUTPUT_NAME ${file_name}
                                             LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/../${vendor}/lib)
  add_dependencies(stand_ins ${target})
endfunction()

nccl_stand_in(emulated_nccl cuda libnccl.so.2)
nccl_stand_in(emulated_rccl hip librccl.so.1)
target_compile_definitions(emulated_rccl PRIVATE EMULATED_RCCL)
