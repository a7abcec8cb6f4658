# tbegen bench quantized: QuantizedEmbedding and the adapter, beside FBGEMM's inference module.
workloads: [uniform, small]
formats: [int8, int4]
batches: 60
