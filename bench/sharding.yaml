# tbegen bench sharding: what each rank of a ShardedEmbedding holds and sends.
workloads: [zipf, onehot]
ranks: [1, 2, 4]
