# tbegen bench pipeline: the same DLRM on TorchRec, with our sharder.
RunOptions:
  world_size: 2
  kernel: tbegen
  sharding_type: table_wise
PipelineConfig:
  all_pipelines: true
