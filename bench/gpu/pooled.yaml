# tbegen bench tbe: the five standard workloads on a GPU. At their sizes the host's time to launch
# may exceed the kernel's, so `uniform` is repeated with sixteen times the batch.
workloads: [uniform, uniform_x16, zipf, onehot, multihot, small]
custom_workloads:
  - {name: uniform_x16, tables: 8, rows: 1_000_000, dim: 64, bag_size: 20, batch_size: 32_768,
     distribution: uniform}
device: cuda
batches_per_turn: 9
