# tbegen bench pipeline: the same DLRM on RocksDB tables, a quarter of whose rows fit the cache.
RunOptions:
  world_size: 2
  compute_kernel: key_value
PipelineConfig:
  all_pipelines: true
