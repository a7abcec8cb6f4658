# tbegen bench tbe: the five standard workloads, beside FBGEMM and nn.EmbeddingBag.
WorkloadOptions:
  workloads: [uniform, zipf, onehot, multihot, small]
ContenderOptions:
  contenders: [tbegen, fbgemm, torch]
KernelOptions:
  optimizer: rowwise_adagrad
  pooling: sum
  dtype: float32
