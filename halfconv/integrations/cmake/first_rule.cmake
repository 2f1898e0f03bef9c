# cmake -DDEPFILE=file -P first_rule.cmake
#
# Drops the empty rules that Make needs. CMake adds its own, and its older versions misread these.
file(READ "${DEPFILE}" text)
string(REGEX REPLACE "([^\\\\])\n.*" "\\1\n" text "${text}")
file(WRITE "${DEPFILE}" "${text}")
