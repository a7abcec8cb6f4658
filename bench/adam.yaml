# tbegen bench tbe: a fused Adam step beside nn.EmbeddingBag with torch.optim.SparseAdam.
workloads: [uniform, zipf]
max_rows: 700_000  # Adam triples each contender's memory
contenders: [tbegen, torch]
optimizer: adam
batches: 12
warmup: 2
