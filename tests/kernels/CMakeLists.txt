lockstep_test(kernels
  SOURCES
    attention_test.cc devices.cc expert_test.cc latent_test.cc layer_test.cc quantized_test.cc
    gpu_products_test.cc lora_test.cc
    same_bits_test.cc sample_test.cc stored_forms_test.cc operators/operators_test.cc
    plain_test.cc
  LINK lockstep_check lockstep_operator_trials)
if(TARGET lockstep_cuda_emulated)
  add_dependencies(kernels_test lockstep_cuda_emulated)
endif()

# Apart from the test bodies, since its loops need the optimiser.
lockstep_part(operator_trials
  SOURCES operators/random_calls.cc operators/trial.cc
  LINK lockstep_check lockstep_operators)
target_compile_options(lockstep_operator_trials PRIVATE -O1)

add_subdirectory(cpu)
