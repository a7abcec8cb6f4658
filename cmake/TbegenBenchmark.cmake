# Native code that only benchmarks use. It defines
#
#   tbegen_add_bare_loop()  builds tbegen_bare_loop.so: the limit that a CPU step is set beside

include_guard(GLOBAL)
include("${CMAKE_CURRENT_LIST_DIR}/TbegenKeyValue.cmake")

function(tbegen_add_bare_loop)
  _tbegen_add_threaded(tbegen_bare_loop "${TBEGEN_CSRC}/benchmark/bare_loop.cpp")
endfunction()
