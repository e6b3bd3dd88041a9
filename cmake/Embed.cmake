# Writes INPUT to OUTPUT as a C++ string literal. The #line keeps GPU compilers' diagnostics pointing at NAME.
file(READ ${INPUT} text)
string(REPLACE "#pragma once" "" text "${text}")
file(WRITE ${OUTPUT} "R\"embedded(#line 1 \"${NAME}\"\n${text})embedded\"\n")
