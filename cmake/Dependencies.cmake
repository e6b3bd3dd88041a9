# Libraries come from the system; `./run` installs them. GPU libraries are opened at run time instead.
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(CLI11 REQUIRED)
find_package(CURL REQUIRED)
find_package(hwy REQUIRED)
find_package(Boost 1.74 CONFIG REQUIRED)

# libcsv has no package file, and Debian's for snappy holds absolute paths, which a cross build cannot use.
function(find_plain_library name header)
  find_path(${name}_INCLUDE_DIR ${header} REQUIRED)
  find_library(${name}_LIBRARY ${name} REQUIRED)
  add_library(lib${name} UNKNOWN IMPORTED)
  set_target_properties(lib${name} PROPERTIES IMPORTED_LOCATION ${${name}_LIBRARY}
                                              INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR})
endfunction()
find_plain_library(csv csv.h)
find_plain_library(snappy snappy-c.h)

pkg_check_modules(zstd REQUIRED IMPORTED_TARGET libzstd)
find_package(ZLIB REQUIRED)
pkg_check_modules(crypto REQUIRED IMPORTED_TARGET libcrypto)
find_package(Iconv REQUIRED)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(yaml REQUIRED IMPORTED_TARGET yaml-cpp)
pkg_check_modules(images REQUIRED IMPORTED_TARGET libpng libjpeg libwebpdemux libwebp)

# The CPU's large matrix products.
add_library(cpu_gemm INTERFACE)
if(APPLE)
  target_link_libraries(cpu_gemm INTERFACE "-framework Accelerate")
else()
  find_plain_library(dnnl dnnl.h) # its own CMake package asks for OpenCL, which we do not use
  if(TEMPER_FUZZ) # the fuzzers' clang may lack an OpenMP of its own, and oneDNN has GCC's
    target_link_libraries(cpu_gemm INTERFACE libdnnl gomp)
  else()
    find_package(OpenMP REQUIRED COMPONENTS CXX)
    target_link_libraries(cpu_gemm INTERFACE libdnnl $<LINK_ONLY:OpenMP::OpenMP_CXX>)
  endif()
endif()
