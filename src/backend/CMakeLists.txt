temper_layer(backend . USES temper_base)
add_subdirectory(cpu)
temper_layer(check check USES temper_backend)

temper_layer(gpu gpu gpu/launchers USES temper_backend temper_cpu) # the host's threads and memory
file(GLOB kernel_text CONFIGURE_DEPENDS gpu/kernels/*.h)
temper_embed(temper_gpu ${kernel_text})

set(drivers cuda hip metal)
foreach(driver ${drivers})
  temper_layer(${driver} gpu/${driver} USES temper_gpu)
  file(GLOB prelude_text CONFIGURE_DEPENDS gpu/${driver}/prelude/*.h)
  temper_embed(temper_${driver} ${prelude_text})
endforeach()

list(TRANSFORM drivers PREPEND temper_)
temper_layer(devices devices USES temper_cpu temper_check ${drivers})
