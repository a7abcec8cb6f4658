# tbegen bench gpu: the most telling cases come first, in case the run is cut short.
custom_workloads:
  # NVIDIA's published H100 case: 1,048,570 unpooled ids over about 350,000 distinct rows. Its
  # exponent is 1.05; with tables this small, 1.025 gives as many rows.
  - {name: published, tables: 10, rows: 1_000_000, dim: 128, batch_size: 104_857, exponent: 1.025}
  - {name: mixed_widths, rows: 250_000, dim: [4, 8, 16, 20, 32, 64, 100, 128, 256], bag_size: 10}
  - {name: narrow, tables: 16, rows: 1_000_000, dim: 8, bag_size: 10}
  - {name: many_tables, tables: 400, rows: [100, 1000, 5000, 20_000], dim: 32, bag_size: 2}
  - {name: ragged, tables: 8, rows: 500_000, dim: 64, bag_size: [1, 5, 20, 50], ragged: true}
cases:
  - {name: zipf_32k, workload: zipf, batch_size: 32_768}
  - {name: published_sgd, workload: published, optimizer: sgd, pooling: none}
  - {name: published_adam, workload: published, optimizer: adam, pooling: none}
  - {name: uniform_32k, workload: uniform, batch_size: 32_768}
  - {name: onehot_64k, workload: onehot, batch_size: 65_536}
  - {name: multihot_8k, workload: multihot, batch_size: 8192}
  - {name: small}
  - {name: zipf}
  - {name: mixed_widths_16k, workload: mixed_widths, batch_size: 16_384}
  - {name: narrow_32k, workload: narrow, batch_size: 32_768}
  - {name: float16_32k, workload: zipf, batch_size: 32_768, dtype: float16}
  - {name: many_tables}
  - {name: uniform}
  - {name: onehot}
  - {name: multihot}
  - {name: ragged_16k, workload: ragged, batch_size: 16_384}
  - {name: bfloat16_32k, workload: zipf, batch_size: 32_768, dtype: bfloat16}
