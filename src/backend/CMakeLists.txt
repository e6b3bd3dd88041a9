temper_layer(backend . USES temper_base)
add_subdirectory(cpu)
temper_layer(check check USES temper_backend)

temper_layer(gpu gpu gpu/launchers USES temper_backend)
file(GLOB kernel_text CONFIGURE_DEPENDS gpu/kernels/*.h)
temper_embed(temper_gpu ${kernel_text})

set(drivers cuda hip metal)
foreach(driver ${drivers})
  temper_layer(${driver} gpu/${driver} USES temper_gpu)
  file(GLOB prelude_text CONFIGURE_DEPENDS gpu/${driver}/prelude/*.h)
  temper_embed(temper_${driver} ${prelude_text})
endforeach()
target_link_libraries(temper_hip PRIVATE temper_cpu) # integrated GPUs take the host's memory

list(TRANSFORM drivers PREPEND temper_)
temper_layer(devices devices USES temper_cpu temper_check ${drivers})
