# tbegen bench fbgemm_adapter: what tbegen.compat.fbgemm adds to a step of the module it wraps.
workloads: [zipf, small]
batches: 200
warmup: 5
