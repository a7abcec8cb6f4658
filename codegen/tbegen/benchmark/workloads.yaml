# The standard workloads. A list gives a value for each table.
- name: uniform
  tables: 8
  rows: 1_000_000
  dim: 64
  bag_size: 20
  batch_size: 2048
  distribution: uniform

- name: zipf
  tables: 8
  rows: 1_000_000
  dim: 64
  bag_size: 20
  batch_size: 2048

# The table sizes of the Criteo Kaggle data.
- name: onehot
  rows: [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27,
         14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]
  dim: 16
  bag_size: 1
  batch_size: 4096

# MLPerf's DLRM-DCNv2, with its tables capped at 500,000 rows.
- name: multihot
  rows: [500000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 500000, 500000, 405282, 10, 2209,
         11938, 155, 4, 976, 14, 500000, 500000, 500000, 500000, 12973, 108, 36]
  dim: 128
  bag_size: [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
  batch_size: 2048

- name: small
  tables: 8
  rows: 100_000
  dim: 32
  bag_size: 5
  batch_size: 64
