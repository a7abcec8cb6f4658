# tbegen bench pipeline: the same DLRM on stock TorchRec.
RunOptions:
  world_size: 2
  kernel: torchrec
  sharding_type: table_wise
PipelineConfig:
  all_pipelines: true
