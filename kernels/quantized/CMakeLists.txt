lockstep_part(quantized SOURCES packer.cc quantizer.cc LINK lockstep_core)
# Its loops are written for the vectoriser.
target_compile_options(lockstep_quantized PRIVATE -O3 -fno-trapping-math)
