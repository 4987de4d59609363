# Included in llama.cpp's project. llama-cpp-python forces this option on in CMake's cache, and a plain variable hides that.
set(LLAMA_BUILD_COMMON OFF)
