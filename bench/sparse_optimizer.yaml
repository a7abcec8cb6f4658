# tbegen bench tbe: the optimizer column is SparseOptimizer(Adam).step() beside SparseAdam.step(),
# on the same gradients of nn.EmbeddingBag.
workloads: [uniform, zipf]
max_rows: 700_000  # Adam triples each contender's memory
contenders: [sparse_optimizer, torch]
optimizer: adam
batches: 12
warmup: 2
