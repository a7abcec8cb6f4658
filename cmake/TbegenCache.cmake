# The device cache, which does not depend on a signature. It defines
#
#   tbegen_add_cache_cuda()           builds tbegen_cache_cuda.so
#   tbegen_add_cache_cuda_emulator()  builds tbegen_cache_cuda_emulator.so
#
# Each registers its ops under its own name.

include_guard(GLOBAL)
include("${CMAKE_CURRENT_LIST_DIR}/Tbegen.cmake")

function(_tbegen_add_cache library target)
  _tbegen_sources(host cache/*.cpp cache/torch/*.cpp)
  _tbegen_sources(device cache/*.cu)
  add_library(${library} MODULE ${host})
  target_include_directories(${library} SYSTEM PRIVATE "${TBEGEN_TORCH_DIR}/include")
  target_compile_definitions(${library} PRIVATE
    TORCH_TARGET_VERSION=0x020a000000000000 "TBEGEN_CACHE_NAMESPACE=\"${library}\"")
  set(cudart "")
  if(target STREQUAL "cuda")
    tbegen_add_cuda_sources(${library} ${device})
    set(cudart "${TBEGEN_CUDART}" rt)
  else()
    tbegen_add_emulated_sources(${library} ${device})
  endif()

  tbegen_add_runtime(core)
  tbegen_add_runtime(${target})
  target_link_libraries(${library} PRIVATE "$<LINK_GROUP:RESCAN,tbegen_core,tbegen_${target}>"
    ${cudart} "${TBEGEN_TORCH_DIR}/lib/libtorch_cpu.so" ${CMAKE_DL_LIBS})
  target_link_options(${library} PRIVATE "LINKER:--no-undefined"
    "-Xlinker" "--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map")
  set_target_properties(${library} PROPERTIES PREFIX "" SKIP_BUILD_RPATH ON)
endfunction()

function(tbegen_add_cache_cuda)
  _tbegen_add_cache(tbegen_cache_cuda cuda)
endfunction()

function(tbegen_add_cache_cuda_emulator)
  _tbegen_add_cache(tbegen_cache_cuda_emulator cuda-emulator)
endfunction()
