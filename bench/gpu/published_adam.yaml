# tbegen bench tbe: the shape of NVIDIA's published H100 case, 1,048,570 unpooled ids over about
# 350,000 distinct rows. Its exponent is 1.05; with tables this small, 1.025 gives as many rows.
custom_workloads:
  - {name: published, tables: 10, rows: 1_000_000, dim: 128, batch_size: 104_857, exponent: 1.025}
optimizer: adam
pooling: none
device: cuda
batches_per_turn: 9
