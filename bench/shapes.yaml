# tbegen bench tbe: other shapes. FBGEMM cannot run odd_widths.
custom_workloads:
  - {name: huge_table, rows: 8_000_000, dim: 64, bag_size: 40, batch_size: 8192}
  - {name: many_tables, tables: 400, rows: [100, 1000, 5000, 20_000], dim: 32, bag_size: 2, batch_size: 512}
  - {name: mixed_widths, rows: 250_000, dim: [4, 8, 16, 20, 32, 64, 100, 128, 256], bag_size: 10}
  - {name: odd_widths, rows: 250_000, dim: [1, 3, 7, 17, 33, 50, 65, 127], bag_size: 10}
  - {name: wide, tables: 4, rows: 100_000, dim: [512, 1024], bag_size: 10, batch_size: 1024}
  - {name: ragged, tables: 8, rows: 500_000, dim: 64, bag_size: [1, 5, 20, 50], ragged: true}
batches: 40
