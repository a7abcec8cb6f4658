# tbegen bench memory: a clipped step through the lazy gradient, with ten times the rows.
custom_workloads:
  - {name: base, tables: 8, rows: 100_000, dim: 64, bag_size: 20, distribution: uniform}
  - {name: rows_x10, tables: 8, rows: 1_000_000, dim: 64, bag_size: 20, distribution: uniform}
unfused: true
