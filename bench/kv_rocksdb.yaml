# tbegen bench kv: skewed ids, one in ten of them new, with a cache for a tenth of the rows.
stores: [dram, rocksdb]
key_space: 500_000
dim: 128
skew: 1.05
hit_rate: 0.9
cache_rows: 50_000
enable_async_update: true
