# tbegen bench tbe: 16-bit tables beside float32.
workloads: uniform
contenders: tbegen
dtype: [float32, float16, bfloat16]
batches: 48
