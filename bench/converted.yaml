# tbegen bench tbe: a converted nn.Embedding, beside torch's fused dense AdamW and SparseAdam.
custom_workloads:
  - {name: embedding, rows: 1_000_000, dim: 128, batch_size: 8192, distribution: uniform}
contenders: [converted, torch_dense, torch]
optimizer: adamw
pooling: none
