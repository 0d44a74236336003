CREATE TABLE IF NOT EXISTS llama_bench (
  build_commit TEXT,
  build_number INTEGER,
  cpu_info TEXT,
  gpu_info TEXT,
  backends TEXT,
  model_filename TEXT,
  model_type TEXT,
  model_size INTEGER,
  model_n_params INTEGER,
  n_batch INTEGER,
  n_ubatch INTEGER,
  n_threads INTEGER,
  cpu_mask TEXT,
  cpu_strict INTEGER,
  poll INTEGER,
  type_k TEXT,
  type_v TEXT,
  n_gpu_layers INTEGER,
  n_cpu_moe INTEGER,
  split_mode TEXT,
  main_gpu INTEGER,
  no_kv_offload INTEGER,
  flash_attn INTEGER,
  devices TEXT,
  tensor_split TEXT,
  tensor_buft_overrides TEXT,
  use_mmap INTEGER,
  use_direct_io INTEGER,
  embeddings INTEGER,
  no_op_offload INTEGER,
  no_host INTEGER,
  fit_target INTEGER,
  fit_min_ctx INTEGER,
  n_prompt INTEGER,
  n_gen INTEGER,
  n_depth INTEGER,
  test_time TEXT,
  avg_ns INTEGER,
  stddev_ns INTEGER,
  avg_ts REAL,
  stddev_ts REAL
);

INSERT INTO llama_bench (build_commit, build_number, cpu_info, gpu_info, backends, model_filename, model_type, model_size, model_n_params, n_batch, n_ubatch, n_threads, cpu_mask, cpu_strict, poll, type_k, type_v, n_gpu_layers, n_cpu_moe, split_mode, main_gpu, no_kv_offload, flash_attn, devices, tensor_split, tensor_buft_overrides, use_mmap, use_direct_io, embeddings, no_op_offload, no_host, fit_target, fit_min_ctx, n_prompt, n_gen, n_depth, test_time, avg_ns, stddev_ns, avg_ts, stddev_ts) VALUES ('3c585b3', '1', 'MKL, Intel(R) Xeon(R) Processor @ 2.60GHz', '', 'BLAS', 'q8_0.gguf', 'llama 256M Q8_0', '143025408', '134515008', '2048', '512', '2', '0x0', '0', '50', 'f16', 'f16', '99', '0', 'layer', '0', '0', '0', 'auto', '0.00', 'none', '1', '0', '0', '0', '0', '0', '0', '8', '0', '0', '2026-12-25T16:21:16Z', '100352591', '1157416', '79.725942', '0.913520');
INSERT INTO llama_bench (build_commit, build_number, cpu_info, gpu_info, backends, model_filename, model_type, model_size, model_n_params, n_batch, n_ubatch, n_threads, cpu_mask, cpu_strict, poll, type_k, type_v, n_gpu_layers, n_cpu_moe, split_mode, main_gpu, no_kv_offload, flash_attn, devices, tensor_split, tensor_buft_overrides, use_mmap, use_direct_io, embeddings, no_op_offload, no_host, fit_target, fit_min_ctx, n_prompt, n_gen, n_depth, test_time, avg_ns, stddev_ns, avg_ts, stddev_ts) VALUES ('3c585b3', '1', 'MKL, Intel(R) Xeon(R) Processor @ 2.60GHz', '', 'BLAS', 'q8_0.gguf', 'llama 256M Q8_0', '143025408', '134515008', '2048', '512', '2', '0x0', '0', '50', 'f16', 'f16', '99', '0', 'layer', '0', '0', '0', 'auto', '0.00', 'none', '1', '0', '0', '0', '0', '0', '0', '0', '4', '0', '2026-12-25T16:21:16Z', '82370360', '815468', '48.564343', '0.482644');
INSERT INTO llama_bench (build_commit, build_number, cpu_info, gpu_info, backends, model_filename, model_type, model_size, model_n_params, n_batch, n_ubatch, n_threads, cpu_mask, cpu_strict, poll, type_k, type_v, n_gpu_layers, n_cpu_moe, split_mode, main_gpu, no_kv_offload, flash_attn, devices, tensor_split, tensor_buft_overrides, use_mmap, use_direct_io, embeddings, no_op_offload, no_host, fit_target, fit_min_ctx, n_prompt, n_gen, n_depth, test_time, avg_ns, stddev_ns, avg_ts, stddev_ts) VALUES ('3c585b3', '1', 'MKL, Intel(R) Xeon(R) Processor @ 2.60GHz', '', 'BLAS', 'q8_0.gguf', 'llama 256M Q8_0', '143025408', '134515008', '2048', '512', '2', '0x0', '0', '50', 'f16', 'f16', '99', '0', 'layer', '0', '0', '0', 'auto', '0.00', 'none', '1', '0', '0', '0', '0', '0', '0', '4', '2', '0', '2026-12-25T16:21:17Z', '97230849', '1246940', '61.715549', '0.788326');
INSERT INTO llama_bench (build_commit, build_number, cpu_info, gpu_info, backends, model_filename, model_type, model_size, model_n_params, n_batch, n_ubatch, n_threads, cpu_mask, cpu_strict, poll, type_k, type_v, n_gpu_layers, n_cpu_moe, split_mode, main_gpu, no_kv_offload, flash_attn, devices, tensor_split, tensor_buft_overrides, use_mmap, use_direct_io, embeddings, no_op_offload, no_host, fit_target, fit_min_ctx, n_prompt, n_gen, n_depth, test_time, avg_ns, stddev_ns, avg_ts, stddev_ts) VALUES ('3c585b3', '1', 'MKL, Intel(R) Xeon(R) Processor @ 2.60GHz', '', 'BLAS', 'q8_0.gguf', 'llama 256M Q8_0', '143025408', '134515008', '2048', '512', '2', '0x0', '0', '50', 'f16', 'f16', '99', '0', 'layer', '0', '0', '0', 'auto', '0.00', 'none', '1', '0', '0', '0', '0', '0', '0', '8', '0', '16', '2026-12-25T16:21:17Z', '105174916', '1360559', '76.072241', '0.983113');
INSERT INTO llama_bench (build_commit, build_number, cpu_info, gpu_info, backends, model_filename, model_type, model_size, model_n_params, n_batch, n_ubatch, n_threads, cpu_mask, cpu_strict, poll, type_k, type_v, n_gpu_layers, n_cpu_moe, split_mode, main_gpu, no_kv_offload, flash_attn, devices, tensor_split, tensor_buft_overrides, use_mmap, use_direct_io, embeddings, no_op_offload, no_host, fit_target, fit_min_ctx, n_prompt, n_gen, n_depth, test_time, avg_ns, stddev_ns, avg_ts, stddev_ts) VALUES ('3c585b3', '1', 'MKL, Intel(R) Xeon(R) Processor @ 2.60GHz', '', 'BLAS', 'q8_0.gguf', 'llama 256M Q8_0', '143025408', '134515008', '2048', '512', '2', '0x0', '0', '50', 'f16', 'f16', '99', '0', 'layer', '0', '0', '0', 'auto', '0.00', 'none', '1', '0', '0', '0', '0', '0', '0', '0', '4', '16', '2026-12-25T16:21:18Z', '84987221', '2048587', '47.083892', '1.119646');
INSERT INTO llama_bench (build_commit, build_number, cpu_info, gpu_info, backends, model_filename, model_type, model_size, model_n_params, n_batch, n_ubatch, n_threads, cpu_mask, cpu_strict, poll, type_k, type_v, n_gpu_layers, n_cpu_moe, split_mode, main_gpu, no_kv_offload, flash_attn, devices, tensor_split, tensor_buft_overrides, use_mmap, use_direct_io, embeddings, no_op_offload, no_host, fit_target, fit_min_ctx, n_prompt, n_gen, n_depth, test_time, avg_ns, stddev_ns, avg_ts, stddev_ts) VALUES ('3c585b3', '1', 'MKL, Intel(R) Xeon(R) Processor @ 2.60GHz', '', 'BLAS', 'q8_0.gguf', 'llama 256M Q8_0', '143025408', '134515008', '2048', '512', '2', '0x0', '0', '50', 'f16', 'f16', '99', '0', 'layer', '0', '0', '0', 'auto', '0.00', 'none', '1', '0', '0', '0', '0', '0', '0', '4', '2', '16', '2026-12-25T16:21:18Z', '98318398', '1070213', '61.031018', '0.661384');
