# What every generated project includes. It defines
#
#   tbegen_add_library(<namespace> TARGETS <cpu|cuda|cuda-emulator>...)
#
# which builds <namespace>.so from the generated sources in the folder <namespace>.

include_guard(GLOBAL)

get_filename_component(TBEGEN_CSRC "${CMAKE_CURRENT_LIST_DIR}/../csrc" ABSOLUTE)

include("${CMAKE_CURRENT_LIST_DIR}/TbegenSettings.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/TbegenCuda.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/TbegenRuntime.cmake")

function(tbegen_add_library namespace)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" TARGETS)
  set(folder "${CMAKE_CURRENT_SOURCE_DIR}/${namespace}")
  set(record "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/record.cpp")
  set(exports "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map")

  add_library(${namespace} MODULE "${folder}/library.cpp" "${record}")
  set_source_files_properties("${record}" PROPERTIES COMPILE_DEFINITIONS
    "TBEGEN_TORCH=\"${TBEGEN_TORCH_VERSION}\";TBEGEN_SANITIZE=\"${TBEGEN_SANITIZE}\"")

  set(cudart "")
  set(archives "")
  foreach(group core ${arg_TARGETS})
    tbegen_add_runtime(${group})
    list(APPEND archives tbegen_${group})
  endforeach()

  if("cpu" IN_LIST arg_TARGETS)
    # The linker keeps the first copy of an inline function. As the last archive, these kernels
    # cannot lend their instructions to the code that runs before the CPU has been checked.
    add_library(${namespace}_cpu STATIC "${folder}/cpu_kernels.cpp")
    target_compile_options(${namespace}_cpu PRIVATE "-march=${TBEGEN_MARCH}")
    set_target_properties(${namespace}_cpu PROPERTIES ARCHIVE_OUTPUT_DIRECTORY CMakeFiles)
    list(APPEND archives ${namespace}_cpu)
  endif()
  if("cuda" IN_LIST arg_TARGETS)
    tbegen_add_cuda_sources(${namespace} "${folder}/cuda_kernels.cu")
    set(cudart "${TBEGEN_CUDART}" rt)
  endif()
  if("cuda-emulator" IN_LIST arg_TARGETS)
    tbegen_add_emulated_sources(${namespace} "${folder}/cuda_kernels.cu")
  endif()

  list(JOIN archives "," archives)
  target_link_libraries(${namespace} PRIVATE "$<LINK_GROUP:RESCAN,${archives}>" ${cudart}
    "${TBEGEN_TORCH_DIR}/lib/libtorch_cpu.so" ${CMAKE_DL_LIBS})
  target_link_options(${namespace} PRIVATE
    "LINKER:--no-undefined" "-Xlinker" "--version-script=${exports}")
  # With no search path, the library binds to whichever torch the process has imported.
  set_target_properties(${namespace} PROPERTIES PREFIX "" SKIP_BUILD_RPATH ON)
  set_property(GLOBAL APPEND PROPERTY TBEGEN_NAMESPACES ${namespace})
endfunction()

# Editing an optimizer changes its namespace, which would leave the old library beside the new.
function(_tbegen_remove_stale_libraries)
  get_property(namespaces GLOBAL PROPERTY TBEGEN_NAMESPACES)
  foreach(earlier IN LISTS TBEGEN_EARLIER_NAMESPACES)
    if(NOT earlier IN_LIST namespaces)
      file(REMOVE "${CMAKE_CURRENT_BINARY_DIR}/${earlier}.so")
    endif()
  endforeach()
  set(TBEGEN_EARLIER_NAMESPACES "${namespaces}" CACHE INTERNAL "")
endfunction()
cmake_language(DEFER CALL _tbegen_remove_stale_libraries)
