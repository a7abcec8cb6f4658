# tbegen bench pipeline: a DLRM on ShardedEmbedding, with each pipeline that it allows.
RunOptions:
  world_size: 2
PipelineConfig:
  all_pipelines: true
