# tbegen bench tbe: ten times the batch, the tables and the rows.
contenders: tbegen
custom_workloads:
  - {name: base, tables: 8, rows: 100_000, dim: 64, bag_size: 20}
  - {name: batch_x10, tables: 8, rows: 100_000, dim: 64, bag_size: 20, batch_size: 20_480}
  - {name: tables_x10, tables: 80, rows: 100_000, dim: 64, bag_size: 20}
  - {name: rows_x10, tables: 8, rows: 1_000_000, dim: 64, bag_size: 20}
batches: 12
