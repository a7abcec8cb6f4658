# tbegen bench tbe: the five standard workloads on a GPU.
workloads: [uniform, zipf, onehot, multihot, small]
device: cuda
batches_per_turn: 9
