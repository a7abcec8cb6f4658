# tbegen bench cache: NVIDIA's published case. Its tables take 393 GB; max_rows makes them smaller.
custom_workloads:
  - {name: published, tables: 10, rows: 25_600_000, dim: 128, batch_size: 104_857}
optimizer: adam
pooling: none
device: cuda
warmup: 1
batches: 8
