# Writes the fatbin INPUT as the C++ source OUTPUT.
file(READ ${INPUT} hex HEX)
if(NOT hex MATCHES "^50ed55ba")
  message(FATAL_ERROR "${INPUT} is not a fatbin. cmake/fatbin.cmake makes one.")
endif()
string(REPEAT "." 64 line)
string(REGEX REPLACE "(${line})" "\\1\n" lines "${hex}")
string(REGEX REPLACE "([0-9a-f][0-9a-f])" "0x\\1," bytes "${lines}")
file(WRITE ${OUTPUT} "namespace qrepack::cuda {\nalignas(16) extern const unsigned char kFatbin[] = {\n${bytes}};\n}\n")
