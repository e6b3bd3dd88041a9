# pip cannot install system packages as ./run does, but it shows this if the build fails.
file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/../scripts/packages.txt rows REGEX "^build ")
if(CMAKE_HOST_APPLE)
  set(installer "brew install")
  list(TRANSFORM rows REPLACE "^.* " "")
else()
  set(installer "sudo apt-get install")
  list(TRANSFORM rows REPLACE "^build +([^ |]+).*$" "\\1")
endif()
list(REMOVE_ITEM rows -)
list(JOIN rows " " packages)
message(NOTICE "Temper is compiled here. It needs these packages, or your system's equivalents:\n"
               "  ${installer} ${packages}\n")
